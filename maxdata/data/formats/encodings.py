"""Text as UTF-8, whatever byte-order mark it came with."""

import codecs
import io
from collections.abc import Iterator

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_READ_BYTES = 2**18


def text_encoding(head: bytes) -> tuple[str, int]:
    """The encoding that a byte-order mark announces, else UTF-8, and the length of the mark."""
    return next(((encoding, len(mark)) for mark, encoding in _MARKS.items() if head.startswith(mark)), ("utf-8", 0))


def head_as_text(head: bytes) -> str:
    encoding, mark_bytes = text_encoding(head)
    return head[mark_bytes:].decode(encoding, "replace")


def utf8_chunks(stream: io.BufferedReader) -> Iterator[bytes]:
    """All that can be read before any damage. UTF-8 is passed on unchecked."""
    head = stream.read(4)
    encoding, mark_bytes = text_encoding(head)
    decoder = None if encoding == "utf-8" else codecs.getincrementaldecoder(encoding)("replace")
    content = head[mark_bytes:] or stream.read1(_READ_BYTES)
    while content:
        yield decoder.decode(content).encode() if decoder else content
        content = stream.read1(_READ_BYTES)
    if decoder:
        yield decoder.decode(b"", final=True).encode()
