"""Megatron's pairs of files: bare token ids in a .bin, and an .idx that says where the documents lie."""

import itertools
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from maxdata.data.formats.base import NO_NAME, File, Format, Part
from maxdata.data.formats.byte_ranges import read_spans
from maxdata.data.formats.companions import find, for_each, unmatched_name
from maxdata.data.formats.megatron_index import SIGNATURE, Index
from maxdata.data.formats.records import MAX_RECORD_BYTES, TOO_LARGE, DamagedFile, IdsInPlace, Record
from maxdata.errors import DataError
from maxdata.storage import Entry, describe, join, open_file

_OTHER_SUFFIX = {".bin": ".idx", ".idx": ".bin", ".BIN": ".IDX", ".IDX": ".BIN"}
_AT_ONCE = 2**16  # Documents, or sequences.
_MOST_SEQUENCES_IN_DOCUMENT = 2**22


class Megatron(Format):
    name = "megatron"
    file_names = NO_NAME  # A .bin may be anything: only its .idx tells.
    divisible, streamed, groups, compressible = True, False, False, False

    def claim(self, root: str, pattern: str, entries: dict[str, Entry]) -> list[File]:
        names = {
            _other(name) if name[-4:].lower() == ".idx" else name for name in entries if name[-4:] in _OTHER_SUFFIX
        }
        if prefix := unmatched_name(root, pattern, entries):
            names = {f"{prefix}.bin"}
        files = [file for file in for_each(root, lambda name: _pair(root, name, entries), sorted(names)) if file]
        for file in files:
            entries.pop(file.name, None)
            entries.pop(_other(file.name), None)
        return files

    def read(self, part: Part) -> Iterator[Record]:
        index = _index_of(part)
        start, stop = map(index.document_at, part.range_of(part.size))
        with part.open() as file:
            while start < stop:
                bounds = index.bounds(start, min(start + _AT_ONCE, stop))
                bounds = bounds[: max(2, int(np.searchsorted(bounds, bounds[0] + _AT_ONCE, "right")))]
                yield from _documents(file, index, bounds)
                start += len(bounds) - 1

    def records_before(self, part: Part) -> int:
        return _index_of(part).document_at(part.range_of(part.size)[0]) if part.index else 0


def _other(name: str) -> str:
    return name[:-4] + _OTHER_SUFFIX[name[-4:]]


def _pair(root: str, name: str, entries: dict[str, Entry]) -> File | None:
    """None for a .bin without an .idx, and for some other .idx."""
    if not (index := find(root, _other(name), entries, is_guess=True)):
        return None
    path, index_path = join(root, name), join(root, index.name)
    if not (tokens := find(root, name, entries)):
        with open_file(index_path, index.size) as file:
            if not SIGNATURE.startswith(file.read(len(SIGNATURE))):
                return None
        raise DataError(f"{index_path} is a Megatron index, but {path} with its tokens is missing. Copy it there.")
    try:
        Index(index_path, index, tokens.size).check_ends()
    except DamagedFile as damage:
        raise DataError(f"{path} is damaged: {damage.reason}. Copy or write the pair again.") from None
    return File(name, tokens.size, f"{tokens.stamp} {index.stamp}", "megatron")


def _index_of(part: Part) -> Index:
    if part.path[-4:] not in (".bin", ".BIN"):
        raise DataError(f"{part.path} is not one of a Megatron .bin and .idx. Narrow the pattern to leave it out.")
    index = Index(_other(part.path), describe(_other(part.path)), part.size)
    if not part.index:
        index.check_ends()
    return index


def _documents(file: BinaryIO, index: Index, bounds: np.ndarray) -> Iterator[Record]:
    if bounds[-1] - bounds[0] > _MOST_SEQUENCES_IN_DOCUMENT:  # So many are only ever taken for a single document.
        yield TOO_LARGE
        return
    starts, stops = index.spans(int(bounds[0]), int(bounds[-1]))
    bounds = bounds - bounds[0]
    fits = np.diff(np.concatenate([[0], np.cumsum(stops - starts)])[bounds]) <= MAX_RECORD_BYTES
    is_read = np.repeat(fits, np.diff(bounds))
    sequences = read_spans(file, starts[is_read], stops[is_read])
    gaps = [0, *np.cumsum(starts[1:] != stops[:-1]).tolist()]  # Up to each sequence.
    for fit, (first, stop) in zip(fits, itertools.pairwise(bounds.tolist()), strict=True):
        if not fit:
            yield TOO_LARGE
            continue
        ids = np.frombuffer(b"".join(itertools.islice(sequences, stop - first)), index.dtype)
        yield IdsInPlace(ids, int(starts[first]) if first < stop and gaps[first] == gaps[stop - 1] else -1)
