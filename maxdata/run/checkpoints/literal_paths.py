"""Keeps Orbax from taking a checkpoint's path for a pattern."""

import fnmatch
from collections.abc import Iterator
from typing import Any

from etils.epath import gpath  # type: ignore[import-untyped]


def keep_paths_literal() -> None:
    """Orbax finds each host's files with etils, for which the folder is part of the pattern, as in `lr[3e-3]`."""
    gpath._GPath.glob = _glob


def _glob(folder: Any, pattern: str) -> Iterator[Any]:
    first, _, rest = pattern.partition("/")
    for child in folder.iterdir() if folder.is_dir() else ():
        if fnmatch.fnmatchcase(child.name, first):
            yield from _glob(child, rest) if rest else [child]
