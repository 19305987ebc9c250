"""Cuts a source's files into splits, from their sizes alone. This cut is part of the stored row order."""

import bisect
import os
from collections.abc import Sequence

from maxdata.data.formats import FORMATS, File, Part

_MAX_FILES_IN_SPLIT = 1024  # Opening files, not reading them, is what small ones cost.

Split = list[tuple[File, Part]]


def name_files(split: Split) -> str:
    return ", ".join(part.path for _, part in split[:3]) + (f" and {len(split) - 3} more" if len(split) > 3 else "")


class Splits:
    """Large files are cut into equal parts; neighbouring small ones are grouped. Memory grows with files only."""

    def __init__(self, root: str, files: Sequence[File], split_bytes: int) -> None:
        self._root = root
        self._groups: list[list[File]] = []
        self._first_split = [0]  # Of each group, and then the total.
        room = -1
        for file in files:
            if file.size <= room and len(self._groups[-1]) < _MAX_FILES_IN_SPLIT:
                self._groups[-1].append(file)
                room -= file.size
                continue
            parts = (
                max(1, -(-file.size // split_bytes)) if FORMATS[file.format].divisible and not file.compressed else 1
            )
            self._groups.append([file])
            self._first_split.append(self._first_split[-1] + parts)
            room = split_bytes - file.size

    def __len__(self) -> int:
        return self._first_split[-1]

    def __getitem__(self, split: int) -> Split:
        group = bisect.bisect_right(self._first_split, split) - 1
        first, stop = self._first_split[group : group + 2]
        return [
            (file, Part(os.path.join(self._root, file.name), split - first, stop - first, file))
            for file in self._groups[group]
        ]
