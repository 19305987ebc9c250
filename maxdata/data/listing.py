"""Finds the files of a source."""

import dataclasses
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from maxdata.errors import DataError
from maxdata.log import logger

_SIDE_FILES = re.compile(r"(README|LICENSE)(\.\w+)?|_SUCCESS|(dataset_info|features)\.json")


@dataclasses.dataclass(frozen=True)
class File:
    name: str  # Relative to the source's root, so that a corpus can move.
    size: int
    modified_ns: int
    format: str = ""


def list_files(pattern: str, own_folders: tuple[str, ...]) -> tuple[str, list[File]]:
    """The folder at which an absolute path or glob starts, and its files sorted by relative name.

    `own_folders` hold what maxdata writes, which must not be found inside a corpus.
    """
    root = Path(pattern)
    while not os.path.isdir(root):
        root = root.parent
    rest = os.path.relpath(pattern, root)
    matches = [rest] if os.path.lexists(pattern) else glob.glob(rest, root_dir=root, recursive=True)
    excluded = tuple(folder + os.sep for folder in own_folders if not root.is_relative_to(folder))
    paths: set[str] = set()
    for match in matches:
        path = os.path.normpath(root / match)
        ancestors = () if path == str(root) else (os.path.realpath(root),)
        paths.update(_walk(path, excluded, ancestors) if os.path.isdir(path) else [path])
    for path in sorted(path for path in paths - {pattern} if _SIDE_FILES.fullmatch(os.path.basename(path))):
        logger.warning(f"{path} is left out, because it describes the data.")
        paths.remove(path)
    prefix = os.path.join(root, "")
    files = [_describe(path, path.removeprefix(prefix)) for path in sorted(paths) if not path.startswith(excluded)]
    return str(root), files


def _walk(folder: str, excluded: tuple[str, ...], ancestors: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if folder + os.sep in excluded:
        logger.warning(f"{folder} is left out of the data, because maxdata writes there.")
    if real in ancestors or (folder + os.sep).startswith(excluded):
        return
    with os.scandir(folder) as entries:
        visible = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in visible:
        if entry.is_dir():
            yield from _walk(entry.path, excluded, (*ancestors, real))
        else:
            yield entry.path


def _describe(path: str, name: str) -> File:
    if not os.path.isfile(path):
        raise DataError(f"{path} is a broken link, a pipe or a device. maxdata needs files that it can read again.")
    status = os.stat(path)
    return File(name, status.st_size, status.st_mtime_ns)
