"""Where an ArrayRecord file's chunks lie and how much they hold, which the library knows but does not tell.

Nothing is verified here: the library checks the same bytes against their hashes before a record is read.
"""

import dataclasses
import functools
import struct
from typing import Any

import numpy as np

from maxdata.data.formats.byte_ranges import read_range
from maxdata.data.formats.records import DamagedFile
from maxdata.storage import open_file

NOT_READABLE = "it is cut short, altered or not an ArrayRecord file"

_BLOCK_BYTES, _BLOCK_HEADER_BYTES = 2**16, 24  # Each block starts with a header, even in the middle of a chunk.
_CHUNK_HEADER = struct.Struct("<8xQ8xc7s8x")  # The size of the data, its kind, and the number of records.
_ENTRY_FIELDS = ("offset", "decoded_size", "records")
_MOST_ENTRY_BYTES = 33
_MOST_METADATA_BYTES = 2**20


@dataclasses.dataclass(frozen=True)
class Footer:
    offsets: np.ndarray  # Of each chunk, and then of the footer.
    first_records: np.ndarray  # Of each chunk, and then the total.
    decoded_sizes: np.ndarray
    content: bytes  # As stored, to the end of the file.


@functools.lru_cache(8)
def read_footer(path: str, size: int, stamp: str) -> Footer:
    """`stamp` keeps a changed file from being taken for the old one."""
    import cramjam
    from google.protobuf.message import DecodeError

    if size % _BLOCK_BYTES or size < 2 * _BLOCK_BYTES:
        raise DamagedFile(f"{NOT_READABLE} (it has {size} bytes)")
    try:
        with open_file(path, size) as file:
            last_block = read_range(file, size - _BLOCK_BYTES, size)
            start = _footer_offset(last_block)
            if not 0 < start < size - _BLOCK_BYTES:
                raise ValueError
            content = read_range(file, start, size - _BLOCK_BYTES) + last_block
        entries = _entries_class().FromString(_entries(_without_block_headers(content, start), size))
        offsets, decoded_sizes, counts = (np.array(getattr(entries, name), np.int64) for name in _ENTRY_FIELDS)
        offsets = np.append(offsets, start)
        if not len(offsets) - 1 == len(counts) == len(decoded_sizes) or (np.diff(offsets, prepend=0) <= 0).any():
            raise ValueError
    except (ValueError, LookupError, struct.error, DecodeError, cramjam.DecompressionError):
        raise DamagedFile(f"{NOT_READABLE} (its index cannot be read)") from None
    return Footer(offsets, np.append(0, np.cumsum(counts)), decoded_sizes, content)


def _footer_offset(last_block: bytes) -> int:
    """It is written three times over, after a byte for the codec and four for sizes."""
    records = memoryview(last_block)[_BLOCK_HEADER_BYTES + _CHUNK_HEADER.size + 5 :]
    size = last_block[_BLOCK_HEADER_BYTES + _CHUNK_HEADER.size + 2]
    if records[:size] != records[size : 2 * size]:
        raise ValueError
    return _varint(records[1:])[0]


def _without_block_headers(content: bytes, offset: int) -> memoryview:
    blocks = range(-offset % _BLOCK_BYTES, len(content), _BLOCK_BYTES)
    pieces = (content[block + _BLOCK_HEADER_BYTES : block + _BLOCK_BYTES] for block in blocks)
    return memoryview(b"".join([content[: blocks.start], *pieces]))


def _entries(chunk: memoryview, file_size: int) -> bytes:
    """The footer's records but for the first, which holds the writer's options."""
    data_size, kind, count = _CHUNK_HEADER.unpack_from(chunk)
    records = min(int.from_bytes(count, "little"), file_size // _CHUNK_HEADER.size)
    most = records * _MOST_ENTRY_BYTES + _MOST_METADATA_BYTES
    data = chunk[_CHUNK_HEADER.size :][:data_size]
    if kind != b"r":
        raise ValueError
    sizes_size, rest = _varint(data[1:])
    sizes, values = (_decompress(chr(data[0]), piece, most) for piece in (rest[:sizes_size], rest[sizes_size:]))
    return bytes(values[_varint(sizes)[0] :])


def _decompress(codec: str, content: memoryview, most: int) -> memoryview:
    import cramjam

    if codec == "\0":
        return content
    size, content = _varint(content)
    into = {
        "b": cramjam.brotli.decompress_into,
        "z": cramjam.zstd.decompress_into,
        "s": cramjam.snappy.decompress_raw_into,
    }
    output = np.empty(min(size, most), np.uint8).data
    return output[: into[codec](bytes(content), output)]


def _varint(content: memoryview) -> tuple[int, memoryview]:
    """The number, and what follows it."""
    number = 0
    for at, byte in enumerate(content[:10]):
        number |= (byte & 127) << 7 * at
        if byte < 128:
            return number, content[at + 1 :]
    raise ValueError


@functools.cache
def _entries_class() -> Any:
    """Messages of three numbers, one after another, parse as one message of three lists."""
    from maxdata.data.formats.tf_example import INTEGERS, message_class

    return message_class({"Entries": [(name, *INTEGERS) for name in _ENTRY_FIELDS]}, "Entries")
