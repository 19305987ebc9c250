"""The block file: a split's token ids, with an index of its documents.

Layout, little-endian: the prelude, a JSON header, three uint32 per document (tokens, file within the split, record
within the part), one CRC-32 per page of tokens, then the tokens. The prelude's CRC-32 covers all between itself
and the tokens. Pages are checked as they are read, so a host touches little more than its own rows.
"""

import dataclasses
import json
import mmap
import struct
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

VERSION = 1  # Raise it when the same files and settings would give other bytes.

_PRELUDE = struct.Struct("<8sIIII")  # magic, CRC-32, header bytes, documents, pages
_MAGIC = b"MAXDATA" + bytes([VERSION])
_PAGE_TOKENS = 4096


class DamagedBlock(Exception):
    """The file is not what was written. The cure is to build it again."""


@dataclasses.dataclass(frozen=True)
class Fault:
    file: int
    record: int
    reason: str


def encode_block(tokens: np.ndarray, index: np.ndarray, tally: Counter[str], first_fault: Fault | None) -> bytes:
    """`tokens` are int32, and `index` is [documents, 3]."""
    index = index.astype("<u4")
    stored = tokens.astype("<u2" if tokens.max(initial=0) < 2**16 else "<u4")
    header = {
        "dtype": stored.dtype.str,
        # Of the documents, not of this layout: ledgers keep it for longer than the cache lives.
        "checksum": zlib.crc32(tokens.astype("<i4", copy=False).data, zlib.crc32(index[:, 0].tobytes())),
        "tally": tally,
        "first_fault": first_fault and dataclasses.asdict(first_fault),
    }
    text = json.dumps(header, sort_keys=True).encode()
    text += b" " * (-len(text) % 8)
    pages = [zlib.crc32(stored[start : start + _PAGE_TOKENS].data) for start in range(0, len(stored), _PAGE_TOKENS)]
    front = text + index.tobytes() + np.array(pages, "<u4").tobytes()
    return b"".join([_PRELUDE.pack(_MAGIC, zlib.crc32(front), len(text), len(index), len(pages)), front, stored.data])


class Block:
    """A memory-mapped block. On a local disk, it stays readable if its file is deleted or replaced."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            magic, crc, header_bytes, documents, pages = _PRELUDE.unpack_from(content)
            index_start = _PRELUDE.size + header_bytes
            tokens_start = index_start + 12 * documents + 4 * pages
            if magic != _MAGIC or zlib.crc32(content[_PRELUDE.size : tokens_start]) != crc:
                raise DamagedBlock
            header = json.loads(bytes(content[_PRELUDE.size : index_start]))
            self._tokens = np.frombuffer(content, header["dtype"], offset=tokens_start)
        except (ValueError, struct.error):
            raise DamagedBlock from None
        self.checksum: int = header["checksum"]
        self.tally: Counter[str] = Counter(header["tally"])
        self.first_fault = Fault(**header["first_fault"]) if header["first_fault"] else None
        index = np.frombuffer(content, "<u4", 3 * documents, index_start).reshape(documents, 3)
        self.document_tokens, self.document_files, self.document_records = index.T
        self._document_starts = np.cumsum(self.document_tokens, dtype=np.int64) - self.document_tokens
        self._page_crcs = np.frombuffer(content, "<u4", pages, tokens_start - 4 * pages)
        self._page_is_checked = bytearray(pages)
        if len(self._tokens) != self.document_tokens.sum():
            raise DamagedBlock

    def read(self, document: int, offset: int, count: int) -> np.ndarray:
        """`count` tokens of a document, from `offset` on."""
        start = self._document_starts.item(document) + offset
        for page in range(start // _PAGE_TOKENS, (start + count - 1) // _PAGE_TOKENS + 1):
            if not self._page_is_checked[page]:
                content = self._tokens[page * _PAGE_TOKENS : (page + 1) * _PAGE_TOKENS]
                if zlib.crc32(content.data) != self._page_crcs.item(page):
                    raise DamagedBlock
                self._page_is_checked[page] = True
        return self._tokens[start : start + count]
