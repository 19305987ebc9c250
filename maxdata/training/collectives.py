"""Counts the collectives that a compiled program runs, from its text."""

import math
import re
from collections.abc import Iterator

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:.+\n)*?)\}(?!\})", re.MULTILINE)
_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|send"
_COLLECTIVE = re.compile(rf"%(\S+) = (.*?) ({_KINDS})(-start)?\(")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|to_apply|true_computation|false_computation)=%([\w.-]+)")


def count_collectives(program: str) -> dict[str, dict[str, int]]:
    """For each kind: how often one device runs it in a step, and the bytes of its results there."""
    bodies = {name: body for _, name, body in _COMPUTATION.findall(program)}
    entry = next(name for is_entry, name, _ in _COMPUTATION.findall(program) if is_entry)
    # A collective that overlaps with other work is written out once for each of its stages, under one channel.
    channels = {channel: rest for channel, *rest in _walk(entry, 1, bodies, entry)}
    totals: dict[str, dict[str, int]] = {}
    for kind, runs, size in sorted(channels.values()):
        total = totals.setdefault(kind, {"count": 0, "bytes": 0})
        total["count"] += runs
        total["bytes"] += runs * size
    return totals


def _walk(name: str, runs: int, bodies: dict[str, str], loop: str) -> Iterator[tuple]:  # type: ignore[type-arg]
    for line in bodies.get(name, "").splitlines():
        if found := _COLLECTIVE.search(line):
            sizes = [_bytes(bits, shape) for bits, shape in _ARRAY.findall(found[2])]
            kind = "reduce-scatter" if name.startswith("all-reduce-scatter") else found[3]
            size = max(sizes) if found[4] or kind == "send" else sum(sizes)  # These also list their operands.
            channel = re.search(r"channel_id=(\d+)", line) if "chain_id" in line else None
            yield (loop, channel[1] if channel else found[1]), "across slices" if kind == "send" else kind, runs, size
        for called in _CALLED.findall(line):
            is_loop = " while(" in line
            yield from _walk(
                called, runs * _trips(line, bodies) if is_loop else runs, bodies, called if is_loop else loop
            )


def _bytes(bits: str, shape: str) -> int:
    return math.prod(map(int, filter(None, shape.split(",")))) * int(bits or 8) // 8


def _trips(loop: str, bodies: dict[str, str]) -> int:
    """Our loops count from 0 up to a constant in their condition."""
    if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop):
        return int(known[1])
    condition = bodies[re.findall(r"condition=%([\w.-]+)", loop)[0]]
    return max(map(int, re.findall(r"s32\[\]\S* constant\((\d+)\)", condition)), default=1)
