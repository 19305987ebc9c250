"""Saved results as Markdown, with the verdict on each target."""

import os
import platform
import re
import statistics
import subprocess
from pathlib import Path
from typing import Any

from rows import ROWS, Row
from workspace import Workspace

from maxdata.processes import usable_cores

Result = dict[str, Any]  # "pairs" of ours and theirs, the "setting" that they were measured in, and "versions".


def ratios(result: Result) -> list[float]:
    return [ours / theirs for ours, theirs in result["pairs"]]


def is_met(row: Row, result: Result) -> bool:
    ratio = statistics.median(ratios(result))
    return row.target is None or (ratio <= row.target if row.less_is_better else ratio >= row.target)


def describe_setting(work: Workspace) -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    here = Path(__file__).parent
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=here, capture_output=True, text=True)
    megabytes = sum(len(text.encode()) for text in work.texts) / 1e6
    return (
        f"{usable_cores()} cores of {processor[1] if processor else platform.machine()} with {memory:.0f} GiB; "
        f"{len(work.texts):,} documents, {megabytes:.0f} MB; maxdata at {commit.stdout.strip() or 'an unknown commit'}"
    )


def spread(values: list[float], unit: str, digits: int = 3) -> str:
    """The median, and the range if there is one."""
    median = statistics.median(values)
    prefixes = [(1e9, "G"), (1e6, "M"), (1e3, "k")] if unit in ("B", "tokens/s") else []
    scale, prefix = next((pair for pair in prefixes if median >= pair[0]), (1, ""))
    middle, low, high = (f"{value / scale:#.{digits}g}".rstrip(".") for value in (median, min(values), max(values)))
    suffix = {"tokens/s": f"{prefix} tokens/s", "×": "×"}.get(unit, f" {prefix}{unit}")
    return f"{middle}{suffix}" + (f" ({low} to {high})" if low != high else "")


def as_markdown(results: dict[str, Result]) -> str:
    lines = ["| Work | Against | maxdata | The other | Ratio | Target | Verdict | Runs |", "|---" * 8 + "|"]
    settings: dict[str, list[str]] = {}
    versions: dict[str, dict[str, None]] = {}
    for name, row in ROWS.items():
        if not (result := results.get(name)):
            continue
        figures = [spread(list(side), row.unit) for side in zip(*result["pairs"], strict=True)]
        target = f"{row.target}× or {'less' if row.less_is_better else 'more'}"
        verdict = "met" if is_met(row, result) else "**missed**"
        judged = [target, verdict] if row.target else ["", ""]
        cells = [row.work, row.against, *figures, spread(ratios(result), "×"), *judged, len(result["pairs"])]
        lines.append(f"| {' | '.join(map(str, cells))} |")
        settings.setdefault(result["setting"], []).append(f"`{name}`")
        for side, packages in result["versions"].items():
            versions.setdefault(side, {}).update(dict.fromkeys(map(" ".join, packages.items())))
    lines += ["", "Each figure is a median, with its range.", ""]
    for setting, names in settings.items():
        lines.append(f"- {setting}{'' if len(settings) == 1 else ': ' + ', '.join(names)}.")
    lines += [f"- Versions for {side}: {', '.join(packages)}." for side, packages in versions.items() if packages]
    return "\n".join(lines) + "\n"
