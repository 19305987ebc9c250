"""Finds the files of a source."""

import dataclasses
import glob
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from maxdata.config import SourceConfig
from maxdata.data.files import hub
from maxdata.data.formats import FORMATS, File
from maxdata.data.formats.detection import detect_formats
from maxdata.data.formats.file_list import is_list, listed_names
from maxdata.errors import DataError, is_outage
from maxdata.log import logger
from maxdata.storage import Entry, RemotePath, describe, glob_matcher, is_url, join, stamp_of
from maxdata.storage.clients import CONNECTIONS

_SIDE_FILES = re.compile(
    r"(README|LICENSE)(\.\w+)?|_SUCCESS|_(common_)?metadata|(dataset_infos?|features)\.json|.*_\$folder\$"
    r"|_(started|committed)_\w+"
)


def list_files(source: SourceConfig, own_folders: tuple[str, ...], split_bytes: int) -> tuple[str, list[File]]:
    """The folder at which the source's path or glob starts, and its files sorted by relative name.

    `own_folders` hold what maxdata writes, which must not be found inside a corpus.
    """
    pattern, unlistable = source.files, None
    try:
        root, found = _match_remote(pattern, own_folders) if is_url(pattern) else _match_local(pattern, own_folders)
    except OSError as error:
        if not pattern.startswith("http") or is_outage(error):
            raise
        root, found, unlistable = _parent(pattern), [], error  # A format may know what names to ask for.
    if source.hf_split and found:
        found = hub.files_of_split(root, found, source.hf_name, source.hf_split)
    entries = {entry.name: entry for entry in found}
    is_of_lists = bool(entries) and all(map(is_list, entries))
    if is_of_lists:
        entries = _describe_listed(root, listed_names(root, list(entries)))
    order = {name: place for place, name in enumerate(entries)} if is_of_lists else {}

    formats = [format for format in FORMATS.values() if not source.format or source.format == format.name]
    files = [file for format in formats for file in format.claim(root, pattern, entries)]
    if not is_of_lists:
        _drop_side_files(root, pattern, entries)
    files += detect_formats(root, list(entries.values()), source.format or "", split_bytes)
    if unlistable and not files:
        raise unlistable
    _warn_of_strays(root, files)
    if not source.hf_split:
        hub.warn_of_mixed_splits(root, [file.name for file in files])
    return root, sorted(files, key=lambda file: (order.get(file.name, 0), file.name))


def is_side_file(name: str) -> bool:
    """Spark keeps unfinished copies in `_temporary`."""
    return bool(_SIDE_FILES.fullmatch(name.rpartition("/")[2])) or "/_temporary/" in f"/{name}"


def _warn_of_strays(root: str, files: list[File]) -> None:
    counts = Counter(file.format for file in files)
    if len(counts) > 1:
        rarest = min(counts, key=counts.__getitem__)
        example = join(root, next(file.name for file in files if file.format == rarest))
        shown = ", ".join(f"{count} {format}" for format, count in counts.most_common())
        logger.warning(f"All these files are read: {shown}, such as {example}. A glob leaves out what is no data.")


def _drop_side_files(root: str, pattern: str, entries: dict[str, Entry]) -> None:
    for name in [name for name in entries if is_list(name) or is_side_file(name)]:
        if join(root, name) != pattern:
            logger.warning(f"{join(root, name)} is left out, because it describes the data.")
            del entries[name]


def _describe_listed(root: str, places: dict[str, str]) -> dict[str, Entry]:
    def describe_listed(name: str) -> Entry:
        try:
            return dataclasses.replace(describe(join(root, name)), name=name)
        except OSError as error:
            raise DataError(f"{places[name]} names {join(root, name)}: {error.strerror}.\nMend the list.") from None

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        mapping = pool.map if any(map(is_url, [root, *places])) else map
        return {entry.name: entry for entry in mapping(describe_listed, places)}


def _match_remote(pattern: str, own_folders: tuple[str, ...]) -> tuple[str, list[Entry]]:
    try:
        return _parent(pattern), [describe(pattern)]
    except (FileNotFoundError, IsADirectoryError):
        if pattern.startswith("http") and not glob.has_magic(pattern):
            raise
    steps = pattern.split("/")
    globs = (at for at, step in enumerate(steps) if at > 2 and glob.has_magic(step))
    # As on a disk, a folder may have a name such as x[1].
    fixed = next((at for at in globs if not RemotePath("/".join(steps[: at + 1])).is_dir()), len(steps))
    root, rest = "/".join(steps[:fixed]), "/".join(steps[fixed:])
    matches, lies_below = glob_matcher(rest or "**"), glob_matcher(f"{rest}/**")
    excluded = tuple(f"{folder}/" for folder in own_folders if not f"{root}/".startswith(f"{folder}/"))
    try:
        entries = [entry for entry in RemotePath(root).list_tree() if matches(entry.name) or lies_below(entry.name)]
    except FileNotFoundError:
        entries = []
    for folder in excluded:
        if any(f"{root}/{entry.name}".startswith(folder) for entry in entries):
            logger.warning(f"{folder} is left out of the data, because maxdata writes there.")
    entries = [
        entry for entry in entries if "/." not in f"/{entry.name}" and not f"{root}/{entry.name}".startswith(excluded)
    ]
    return root if entries or rest else _parent(root), entries


def _parent(address: str) -> str:
    return str(RemotePath(address).parent)


def _match_local(pattern: str, own_folders: tuple[str, ...]) -> tuple[str, list[Entry]]:
    root = Path(pattern)
    while not os.path.isdir(root):
        root = root.parent
    rest = os.path.relpath(pattern, root)
    matches = [rest] if os.path.lexists(pattern) else glob.glob(rest, root_dir=root, recursive=True)
    excluded = tuple(folder + os.sep for folder in own_folders if not root.is_relative_to(folder))
    prefix = os.path.join(root, "")
    paths: set[str] = set()
    for match in matches:
        path = os.path.normpath(prefix + match)
        ancestors = () if path == str(root) else (os.path.realpath(root),)
        paths.update(_walk(path, excluded, ancestors) if os.path.isdir(path) else [path])
    kept = (path for path in sorted(paths) if not path.startswith(excluded))
    return str(root), [_describe(path, path.removeprefix(prefix)) for path in kept]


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


def _describe(path: str, name: str) -> Entry:
    try:
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return Entry(name, status.st_size, stamp_of(status))
    except OSError as error:
        if is_outage(error):
            raise
    raise DataError(f"{path} is a broken link, a pipe or a device. maxdata needs files that it can read again.")
