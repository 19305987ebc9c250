"""Tells the formats of a source's files, and opens few of them to do so."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from maxdata.data.formats import FORMATS, DamagedFile, File, Format, Part, compression
from maxdata.data.formats.base import NO_NAME
from maxdata.data.formats.content import HEAD_BYTES, format_of
from maxdata.errors import ConfigError, DataError
from maxdata.storage import Entry, is_url, join, open_file
from maxdata.storage.clients import CONNECTIONS

_MOST_OPENED_FILES = 64  # With more, names are trusted until a file is read, so that the first step does not wait.


def check_file_type(file_type: str) -> None:
    if file_type and file_type not in FORMATS:
        raise ConfigError(f"grain_file_type={file_type} is not one that maxdata reads: {', '.join(sorted(FORMATS))}.")


def detect_formats(root: str, entries: Sequence[Entry], file_type: str, split_bytes: int) -> list[File]:
    check_file_type(file_type)

    given, opens_all = FORMATS.get(file_type), len(entries) <= _MOST_OPENED_FILES
    candidates = [format for format in FORMATS.values() if format.is_archive or not given]
    searches = [(re.compile(format.file_names).search, format) for format in candidates if format.file_names != NO_NAME]
    is_named_json = re.compile(FORMATS["json"].file_names).search

    def detect(entry: Entry) -> File:
        name, suffixes = compression.SUFFIX.subn("", entry.name.lower())
        named = next((format for search, format in searches if search(name)), given)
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
    has_suffix = bool(compression.SUFFIX.search(entry.name.lower()))
    path = join(root, entry.name)
    head, is_compressed = _read_head(path, entry.size)
    format = format_of(path, head, given, named)
    if format.name == "tokens" and not has_suffix and not head:  # Bare ids can start as a compressed file does.
        is_compressed = False
    if is_compressed and not format.compressible:
        raise DataError(f"{path} is a compressed {format.name} file, which is read by ranges. Decompress it.")
    is_compressed = is_compressed or (has_suffix and format.compressible)
    file = File(entry.name, entry.size, entry.stamp, format.name, is_compressed)
    try:
        most_parts = format.most_parts(Part(path, file=file)) if entry.size > split_bytes else 0
    except DamagedFile:  # Told when it is read.
        most_parts = 1
    return dataclasses.replace(file, most_parts=most_parts)


def _read_head(path: str, size: int) -> tuple[bytes, bool]:
    with open_file(path, size) as file:
        head = file.read(HEAD_BYTES)
        if not compression.codec_of(head):
            return head, False
        file.seek(0)
        with compression.decompressed(file) as stream, contextlib.suppress(DamagedFile):  # Told when it is read.
            return stream.read(HEAD_BYTES), True
    return b"", True
