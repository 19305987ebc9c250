"""Turns bytes into text. Text is UTF-8, unless a byte-order mark announces UTF-16; nothing is guessed."""

import codecs
import io
from collections.abc import Iterator

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_READ_BYTES = 2**18


def text_encoding(head: bytes) -> tuple[str, int]:
    """The encoding that a byte-order mark announces, else UTF-8, and the length of the mark."""
    return next(((encoding, len(mark)) for mark, encoding in _MARKS.items() if head.startswith(mark)), ("utf-8", 0))


def decode_text(content: bytes, errors: str = "strict") -> str:
    """The text without its byte-order mark. A UnicodeDecodeError counts bytes from the start of `content`."""
    return content.decode(text_encoding(content)[0], errors).removeprefix("\ufeff")


def head_as_text(head: bytes) -> str:
    """For the start of a file, which may end within a character or be no text at all."""
    return decode_text(head, "replace")


def open_text(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Keeps line ends as they are. A byte that is not UTF-8 becomes a lone surrogate, so it spoils only its record."""
    encoding, mark_bytes = text_encoding(stream.peek(4))
    stream.read(mark_bytes)
    return io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8" else "replace", "")


def as_utf8(content: bytes, encoding: str) -> bytes:
    """For whole lines from the middle of a file. UTF-8 is passed on unchecked."""
    return content if encoding == "utf-8" else content.decode(encoding, "replace").encode()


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
