"""Files that are one array of token ids: nanoGPT's and llm.c's .bin, and .npy with or without its header."""

import dataclasses
import functools
import io
import itertools
import re
import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from maxdata.data.formats.base import Format, Part
from maxdata.data.formats.byte_ranges import read_range
from maxdata.data.formats.records import MAX_RECORD_BYTES, DamagedFile, IdsInPlace, Record
from maxdata.errors import DataError

_NPY = b"\x93NUMPY"
_LLMC_HEADER, _LLMC_HEADER_BYTES = struct.Struct("<3i"), 1024  # A magic number, a version and the count of ids.
_LLMC_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_OTHERS = {20240326: "model", 20240328: "tokenizer", 20240522: "benchmark", 20240803: "model"}
_HEAD_BYTES = 2**14
_SEARCH_IDS, _LONGEST_SEARCH_IDS = 2**13, 2**20


@dataclasses.dataclass(frozen=True)
class _Array:
    offset: int
    dtype: np.dtype
    length: int
    row_length: int = 0  # If it has two dimensions.

    def read(self, file: BinaryIO, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(read_range(file, self.byte_of(start), self.byte_of(stop)), self.dtype)

    def byte_of(self, index: int) -> int:
        return self.offset + index * self.dtype.itemsize


class TokenFile(Format):
    """A document belongs to the part in which it starts. One too long for that is cut, and overlaps by an id."""

    name = "tokens"
    file_names = re.compile(r"\.(bin|npy|ds)$")
    divisible, streamed, groups, compressible, has_signature = True, False, False, False, True

    def recognises(self, head: bytes) -> bool:
        return head.startswith(_NPY) or int.from_bytes(head[:4], "little") in _LLMC_DTYPES

    def read(self, part: Part) -> Iterator[Record]:
        ids, offset, edges = _documents(part)
        for start, stop in itertools.pairwise(edges):
            yield IdsInPlace(ids[start:stop], offset + start * ids.itemsize)

    def records_before(self, part: Part) -> int:
        return sum(_count_records(dataclasses.replace(part, index=index)) for index in range(part.index))


def require_ids(part: Part) -> None:
    if not part.options.wants_ids:
        raise DataError(
            f"{part.path} is read as a file of token ids, not of text.\nSet tokenize_train_data=false (for evaluation, "
            "tokenize_eval_data), or narrow the pattern to leave it out. A Megatron .bin needs its .idx beside it."
        )


@functools.lru_cache(maxsize=2**16)
def _count_records(part: Part) -> int:
    return len(_documents(part)[2]) - 1


def _documents(part: Part) -> tuple[np.ndarray, int, list[int]]:
    """The part's ids, the byte at which they start, and where each record starts and the last ends."""
    require_ids(part)
    separator = part.options.separator_id
    with part.open() as file:
        array = _find_array(part, file.read(_HEAD_BYTES))
        if array.row_length:
            start, stop = (row * array.row_length for row in part.range_of(array.length // array.row_length))
            edges = list(range(0, stop - start + 1, array.row_length))
            return array.read(file, start, stop), array.byte_of(start), edges
        (start, _), (stop, is_within) = (_edge(file, array, at, separator) for at in part.range_of(array.length))
        if start >= stop:
            return np.empty(0, array.dtype), 0, [0]
        ids = array.read(file, start, stop + is_within)
    inner = [] if separator is None else (np.flatnonzero(ids[:-1] == separator) + 1).tolist()
    return ids, array.byte_of(start), [0, *inner, len(ids)]


def _edge(file: BinaryIO, array: _Array, index: int, separator: int | None) -> tuple[int, bool]:
    """The first start of a document from `index` on; if none is near, `index`, which then lies within one."""
    if index in (0, array.length):
        return index, False
    if separator is None:
        return index, True
    limit = min(index - 1 + _LONGEST_SEARCH_IDS, array.length)
    for start in range(index - 1, limit, _SEARCH_IDS):
        found = np.flatnonzero(array.read(file, start, min(start + _SEARCH_IDS, limit)) == separator)
        if len(found):
            return start + int(found[0]) + 1, False
    return (limit, False) if limit == array.length else (index, True)


def _find_array(part: Part, head: bytes) -> _Array:
    magic = int.from_bytes(head[:4], "little")
    if magic in _LLMC_OTHERS:
        raise DataError(f"{part.path} is llm.c's {_LLMC_OTHERS[magic]} file. Narrow the pattern to leave it out.")
    if head.startswith(_NPY):
        array = _npy_array(part, head)
    elif magic in _LLMC_DTYPES and len(head) >= _LLMC_HEADER.size:
        array = _Array(_LLMC_HEADER_BYTES, np.dtype(_LLMC_DTYPES[magic]), _LLMC_HEADER.unpack_from(head)[2] % 2**32)
    else:
        return _bare_array(part, head)
    if array.byte_of(array.length) != part.size:
        raise DamagedFile(f"it has {part.size} bytes, where its header promises {array.byte_of(array.length)}")
    return array


def _npy_array(part: Part, head: bytes) -> _Array:
    npy, header = np.lib.format, io.BytesIO(head)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, is_by_column, dtype = read_header(header)
    except Exception:  # NumPy passes on whatever Python's parser raises.
        raise DamagedFile("its .npy header cannot be read") from None
    row_length = shape[1] if len(shape) == 2 and 1 not in shape else 0
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (row_length and is_by_column):
        order = " in Fortran order" if is_by_column else ""
        raise DataError(
            f"{part.path} holds an array of {dtype} with shape {shape}{order}.\n"
            "Save token ids as integers, in one dimension or in rows in C order."
        )
    if row_length * dtype.itemsize > MAX_RECORD_BYTES:
        raise DataError(f"{part.path} has rows of over {MAX_RECORD_BYTES >> 20} MiB. Save it in one dimension.")
    return _Array(header.tell(), dtype, shape[0] * (shape[1] if len(shape) == 2 else 1), row_length)


def _bare_array(part: Part, head: bytes) -> _Array:
    """Only token_dtype tells its type, so that is held against what a wrong one would give."""
    if re.search(r"_(document|sentence)\.bin$", part.path):
        raise DataError(f"{part.path} is named as Megatron's files are, and needs its .idx beside it. Copy it there.")
    dtype = np.dtype(part.options.token_dtype).newbyteorder("<")
    ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
    is_too_wide = dtype.itemsize >= 4 and bool(len(ids)) and not 0 <= int(ids.min()) <= int(ids.max()) < 2**22
    # The upper half of a wider id is 0, or nearly so, while the lower half varies.
    is_too_narrow = len(ids) >= 32 and int(ids[1::2].max()) < 4 and int(np.median(ids[::2])) >= 8
    if is_too_wide or is_too_narrow or part.size % dtype.itemsize:
        raise DataError(
            f"{part.path} has no header, and its {part.size} bytes are not ids of token_dtype={dtype.name}.\n"
            "Set token_dtype to the type that it was written with: nanoGPT's is uint16, and a vocabulary of over "
            "65,536 needs uint32. A Megatron .bin needs its .idx beside it."
        )
    return _Array(0, dtype, part.size // dtype.itemsize)
