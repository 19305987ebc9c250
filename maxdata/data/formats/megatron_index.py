"""Megatron's .idx: where each sequence lies in the .bin, and at which sequence each document starts."""

import bisect
import functools
import struct

import numpy as np

from maxdata.data.formats.records import DamagedFile
from maxdata.storage import Entry, open_file

SIGNATURE = b"MMIDIDX\0\0"

_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_PAGE_BYTES = 2**14
_SEQUENCES_AT_ONCE = 2**18


class Index:
    """Reads only what is asked for, since the file may have gigabytes."""

    def __init__(self, path: str, entry: Entry, bin_size: int) -> None:
        self._path, self._entry, self._bin_size = path, entry, bin_size
        if entry.size < _HEADER.size:
            raise self.damage("is cut short")
        signature, version, dtype, self.sequences, bounds = _HEADER.unpack(self._read(0, _HEADER.size))
        if signature != SIGNATURE or version != 1 or dtype not in _DTYPES or not bounds:
            raise self.damage("does not start as Megatron's do")
        self._lists_documents = bounds > 1  # GPT-NeoX's merge lists none. Its loader takes each sequence for one.
        self.dtype, self.documents = np.dtype(_DTYPES[dtype]), bounds - 1 or self.sequences
        self._offsets_at = _HEADER.size + 4 * self.sequences
        self._bounds_at = self._offsets_at + 8 * self.sequences
        promised = self._bounds_at + 8 * bounds
        if entry.size not in (promised, promised + self.sequences):  # A multimodal one ends with a byte for each.
            raise self.damage(f"has {entry.size} bytes, where its header promises {promised}")

    def damage(self, fault: str) -> DamagedFile:
        return DamagedFile(f"its index {self._path} {fault}")

    def check_ends(self) -> None:
        """That the documents cover all sequences, and the sequences end where the .bin does."""
        if not self._bin_size:
            raise DamagedFile("it has 0 bytes")
        if self._bound(0) != 0 or self._bound(self.documents) != self.sequences:
            raise self.damage("has sequences that belong to no document")
        for stop in range(self.sequences, 0, -_SEQUENCES_AT_ONCE):  # The last sequence is all but always the one.
            for start in (stop - 1, max(stop - _SEQUENCES_AT_ONCE, 0)):
                if self.spans(start, stop)[1].max() == self._bin_size:
                    return
        raise self.damage(f"ends before its {self._bin_size} bytes do")

    def document_at(self, byte: int) -> int:
        """The first to start at or after `byte`. Even with offsets out of order, it never falls as `byte` grows."""
        if not 0 < byte < self._bin_size:
            return self.documents if byte else 0
        sequence = bisect.bisect_left(range(self.sequences), byte, key=self._offset)
        if self.documents == self.sequences:
            return sequence
        return bisect.bisect_left(range(self.documents), sequence, key=self._bound)

    def bounds(self, start: int, stop: int) -> np.ndarray:
        """The first sequence of each of these documents, and of the next."""
        if not self._lists_documents:
            return np.arange(start, stop + 1)
        bounds = self._numbers(self._bounds_at, "<i8", start, stop + 1)
        if bounds.min() < 0 or bounds.max() > self.sequences or np.diff(bounds).min() < 0:
            raise self.damage("has documents that are out of order")
        return bounds

    def spans(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The bytes at which these sequences start and stop."""
        beyond = min(stop + 1, self.sequences)  # One more, for the check of the last.
        starts = self._numbers(self._offsets_at, "<i8", start, beyond)
        sizes = self._numbers(_HEADER.size, "<i4", start, beyond) * self.dtype.itemsize
        if ((starts < 0) | (sizes < 0) | (starts > self._bin_size - sizes)).any():
            raise self.damage(f"has a sequence outside its {self._bin_size} bytes, so one of the two is cut or altered")
        stops = starts + sizes
        overlaps = np.sort(starts[sizes > 0])[1:] < np.sort(stops[sizes > 0])[:-1]
        if overlaps.any() or (starts % self.dtype.itemsize).any():
            raise self.damage("has sequences that overlap, or start within a token")
        return starts[: stop - start], stops[: stop - start]

    def _offset(self, sequence: int) -> int:
        return int(self._numbers(self._offsets_at, "<i8", sequence, sequence + 1)[0])

    def _bound(self, document: int) -> int:
        if not self._lists_documents:
            return document
        return int(self._numbers(self._bounds_at, "<i8", document, document + 1)[0])

    def _numbers(self, at: int, dtype: str, start: int, stop: int) -> np.ndarray:
        width = np.dtype(dtype).itemsize
        return np.frombuffer(self._read(at + start * width, at + stop * width), dtype).astype(np.int64)

    def _read(self, start: int, stop: int) -> bytes:
        page = start - start % _PAGE_BYTES
        if stop <= page + _PAGE_BYTES:
            content = _cached_page(self._path, self._entry, page)[start - page : stop - page]
        else:
            content = _fetch(self._path, self._entry, start, stop - start)
        if len(content) < stop - start:
            raise self.damage("is cut short")
        return content


@functools.lru_cache(512)
def _cached_page(path: str, entry: Entry, start: int) -> bytes:
    """Every search starts with the same few pages, and ends within one."""
    return _fetch(path, entry, start, _PAGE_BYTES)


def _fetch(path: str, entry: Entry, start: int, size: int) -> bytes:
    with open_file(path, entry.size, entry.stamp) as file:
        file.seek(start)
        return file.read(size)
