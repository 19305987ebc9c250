"""datatrove's token files: bare ids in a .ds, and a .ds.index with the number of ids up to each document's end."""

import bisect
import itertools
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from maxdata.data.formats.base import NO_NAME, File, Format, Part
from maxdata.data.formats.byte_ranges import read_range, read_spans
from maxdata.data.formats.companions import find, for_each
from maxdata.data.formats.records import MAX_RECORD_BYTES, TOO_LARGE, DamagedFile, IdsInPlace, Record
from maxdata.data.formats.token_files import require_ids
from maxdata.errors import DataError
from maxdata.storage import Entry, describe, open_file

_COMPANIONS = (".ds.index", ".ds.metadata", ".ds.loss")
_END_BYTES = 8
_DOCUMENTS_AT_ONCE = 2**16


class Datatrove(Format):
    name, kind = "datatrove", "tokens"
    file_names = NO_NAME  # Without its index, a .ds is a bare array.
    divisible, streamed, groups, compressible = True, False, False, False

    def claim(self, root: str, pattern: str, entries: dict[str, Entry]) -> list[File]:
        names = [name for name in entries if name.endswith(".ds")]
        files = [file for file in for_each(root, lambda name: _pair(root, entries[name], entries), names) if file]
        companions = [name for name in entries if name.endswith(_COMPANIONS)] if names else []
        for name in [*companions, *(file.name for file in files)]:
            del entries[name]
        return files

    def read(self, part: Part) -> Iterator[Record]:
        require_ids(part)
        with _Index(part) as index, part.open() as file:
            first, last = map(index.document_at, part.range_of(part.size))
            for start in range(first, last, _DOCUMENTS_AT_ONCE):
                edges = index.edges(start, min(start + _DOCUMENTS_AT_ONCE, last))
                _refuse_loss_mask(part, int(edges[0]), int(edges[-1]))
                starts, stops = edges[:-1] * index.dtype.itemsize, edges[1:] * index.dtype.itemsize
                fits = stops - starts <= MAX_RECORD_BYTES
                contents = read_spans(file, starts[fits], stops[fits])
                for fit, offset in zip(fits.tolist(), starts.tolist(), strict=True):
                    yield IdsInPlace(np.frombuffer(next(contents), index.dtype), offset) if fit else TOO_LARGE

    def records_before(self, part: Part) -> int:
        with _Index(part) as index:
            return index.document_at(part.range_of(part.size)[0])


def _pair(root: str, tokens: Entry, entries: dict[str, Entry]) -> File | None:
    if not (index := find(root, f"{tokens.name}.index", entries, is_guess=True)):
        return None
    loss = find(root, f"{tokens.name}.loss", entries, is_guess=True)
    stamps = [tokens.stamp, index.stamp, *([f"{loss.stamp} loss"] if loss else [])]
    return File(tokens.name, tokens.size, " ".join(stamps), "datatrove")


def _refuse_loss_mask(part: Part, start: int, stop: int) -> None:
    """The file has a byte for each id."""
    if not part.file or not part.file.stamp.endswith(" loss"):
        return
    with open_file(f"{part.path}.loss") as file:
        for at, until in itertools.pairwise([*range(start, stop, MAX_RECORD_BYTES), stop]):
            if 0 in read_range(file, at, until):
                raise DataError(
                    f"{part.path}.loss marks tokens that must not be trained, and maxdata does not read such a mask.\n"
                    "Write the ids with a completion_mask column instead, or remove that file to train on all."
                )


class _Index:
    _file: BinaryIO

    def __init__(self, part: Part) -> None:
        self._path, self._tokens_size = f"{part.path}.index", part.size

    def __enter__(self) -> "_Index":
        entry = describe(self._path)
        self._file, self._documents = open_file(self._path, entry.size, entry.stamp), entry.size // _END_BYTES
        total = self._start(self._documents)
        if entry.size % _END_BYTES or not total or self._tokens_size not in (2 * total, 4 * total):
            self._file.close()
            raise DataError(
                f"{self._path} counts {total} ids, which do not fill the {self._tokens_size} bytes of its .ds.\n"
                "Copy or write the pair again."
            )
        self.dtype = np.dtype(f"<u{self._tokens_size // total}")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def document_at(self, byte: int) -> int:
        """The first to start at or after `byte`."""
        if not 0 < byte < self._tokens_size:
            return self._documents if byte else 0
        return bisect.bisect_left(range(self._documents), -(-byte // self.dtype.itemsize), key=self._start)

    def edges(self, start: int, stop: int) -> np.ndarray:
        """The first id of each of these documents, and of the next."""
        ends = np.frombuffer(read_range(self._file, start * _END_BYTES, stop * _END_BYTES), "<i8")
        edges = np.concatenate([[self._start(start)], ends])
        if edges[0] < 0 or np.diff(edges).min() < 0 or edges[-1] > self._tokens_size // self.dtype.itemsize:
            raise DamagedFile(f"its index {self._path} has documents that are out of order")
        return edges

    def _start(self, document: int) -> int:
        if not document:
            return 0
        end = read_range(self._file, (document - 1) * _END_BYTES, document * _END_BYTES)
        return int.from_bytes(end, "little", signed=True)
