"""Reads the lines of one part of a file. A line belongs to the part in which it starts."""

import os
from typing import BinaryIO

from maxdata.data.formats.base import MAX_RECORD_BYTES, Part, text_encoding

_SEARCH_BYTES = 2**16


def read_lines(part: Part) -> list[bytes | None]:
    """Lines as UTF-8, without their newline. None stands for one that is too long to read."""
    with open(part.path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        encoding, mark_bytes = text_encoding(file.read(4))
        newline = "\n".encode(encoding)
        unit = len(newline)
        start, stop = (mark_bytes + edge * unit for edge in part.range_of(-(-(size - mark_bytes) // unit)))
        first = start if start == mark_bytes else _after_newline(file, newline, start - unit, stop)
        if first is None or first >= stop:
            return []
        limit = stop + MAX_RECORD_BYTES
        end = _after_newline(file, newline, stop - unit, min(size, limit))
        last_is_too_long = end is None and size > limit
        file.seek(first)
        content = file.read((stop if last_is_too_long else end or size) - first)
    if encoding != "utf-8":
        content = content.decode(encoding, "replace").encode()
    lines: list[bytes | None] = list(content.removesuffix(b"\n").split(b"\n"))
    if last_is_too_long:
        lines[-1] = None
    return lines


def _after_newline(file: BinaryIO, newline: bytes, start: int, stop: int) -> int | None:
    """The offset just past the first newline between two offsets."""
    file.seek(start)
    for offset in range(start, stop, _SEARCH_BYTES):
        chunk = file.read(min(_SEARCH_BYTES, stop - offset))
        found = chunk.find(newline)
        while found > 0 and found % len(newline):  # In UTF-16, halves of two characters can look like one.
            found = chunk.find(newline, found + 1)
        if found >= 0:
            return offset + found + len(newline)
    return None
