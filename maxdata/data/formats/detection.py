"""Tells a file's format from its name and its first bytes."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from maxdata.data.formats import FORMATS, DamagedFile, File, Format, Part, compression
from maxdata.data.formats.json_array import holds_array
from maxdata.errors import ConfigError, DataError
from maxdata.storage import Entry, is_url, join, open_file
from maxdata.storage.clients import CONNECTIONS

_HEAD_BYTES = 4096
_MOST_OPENED_FILES = 64  # With more, names are trusted, so that the first step does not wait for each file.
_UNREAD_NAMES = re.compile(r"\.(zip|tar|tgz|7z|xlsx?|docx?|pdf|pkl|bin|idx)(-\d[\w-]*)?$")


def check_file_type(file_type: str) -> None:
    if file_type and file_type not in FORMATS:
        raise ConfigError(f"grain_file_type={file_type} is not one that maxdata reads: {', '.join(sorted(FORMATS))}.")


def detect_formats(root: str, entries: Sequence[Entry], file_type: str, split_bytes: int) -> list[File]:
    check_file_type(file_type)

    given, opens_all = FORMATS.get(file_type), len(entries) <= _MOST_OPENED_FILES
    searches = [(re.compile(format.file_names).search, format) for format in FORMATS.values()]
    is_named_json = re.compile(FORMATS["json"].file_names).search

    def detect(entry: Entry) -> File:
        name, suffixes = compression.SUFFIX.subn("", entry.name.lower())
        named = given or next((format for search, format in searches if search(name)), None)
        if named and not opens_all:
            may_be_large_array = entry.size > split_bytes and not given and is_named_json(name)
            if named.compressible if suffixes else not may_be_large_array:
                return File(entry.name, entry.size, entry.stamp, named.name, bool(suffixes))
        return _look_into(root, entry, given, named, split_bytes)

    if not is_url(root):
        return list(map(detect, entries))
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(detect, entries))


def _look_into(root: str, entry: Entry, given: Format | None, named: Format | None, split_bytes: int) -> File:
    name, suffixes = compression.SUFFIX.subn("", entry.name.lower())
    path = join(root, entry.name)
    head, is_compressed = _read_head(path, entry.size)
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise DataError(f"{path} is only a Git LFS pointer to the data. Run `git lfs pull` there.")
    format = given or _by_content(name, head, named)
    if format is None:
        hint = " A Megatron .bin needs its .idx beside it." if name.endswith(".bin") else ""
        raise DataError(
            f"{path} is not in a format that maxdata reads ({', '.join(sorted(FORMATS))}).{hint}\n"
            "Narrow the pattern to leave it out, or set grain_file_type if its name misleads."
        )
    if is_compressed and not format.compressible:
        raise DataError(f"{path} is a compressed {format.name} file, which is read by ranges. Decompress it.")
    is_compressed = is_compressed or bool(suffixes and format.compressible)
    file = File(entry.name, entry.size, entry.stamp, format.name, is_compressed)
    try:
        most_parts = format.most_parts(Part(path, file=file)) if entry.size > split_bytes else 0
    except DamagedFile:  # Told when it is read.
        most_parts = 1
    return dataclasses.replace(file, most_parts=most_parts)


def _by_content(name: str, head: bytes, named: Format | None) -> Format | None:
    fitting = [format for format in FORMATS.values() if format.recognises(head)]
    if signed := [format for format in fitting if format.has_signature]:
        return named if named in signed else signed[0]
    format = named or (fitting[0] if fitting and not _UNREAD_NAMES.search(name) else None)
    return FORMATS["json"] if format is FORMATS["jsonl"] and holds_array(name, head) else format


def _read_head(path: str, size: int) -> tuple[bytes, bool]:
    with open_file(path, size) as file:
        head = file.read(_HEAD_BYTES)
        if not compression.codec_of(head):
            return head, False
        file.seek(0)
        with compression.decompressed(file) as stream, contextlib.suppress(DamagedFile):  # Told when it is read.
            return stream.read(_HEAD_BYTES), True
    return b"", True
