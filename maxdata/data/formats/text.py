"""Plain text: one document per file."""

import os
import re
from collections.abc import Iterator

from maxdata.data.formats.base import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    BadRecord,
    Format,
    Part,
    Record,
    head_as_text,
    text_encoding,
)


class Text(Format):
    name = "text"
    file_names = re.compile(r"\.(txt|text|md|rst|html?|py)$")
    divisible = False

    def recognises(self, head: bytes) -> bool:
        return "\0" not in head_as_text(head)

    def read(self, part: Part) -> Iterator[Record]:
        yield TOO_LARGE if os.path.getsize(part.path) > MAX_RECORD_BYTES else self._read_whole(part.path)

    def records_before(self, part: Part) -> int:
        return 0

    def _read_whole(self, path: str) -> Record:
        with open(path, "rb") as file:
            content = file.read()
        encoding, mark_bytes = text_encoding(content)
        try:
            text = content[mark_bytes:].decode(encoding)
        except UnicodeDecodeError as error:
            return BadRecord(f"byte {error.start + mark_bytes} is not valid {encoding}; save the file as UTF-8")
        if "\0" in text[:4]:
            return BadRecord("it looks like UTF-32, or UTF-16 without a byte-order mark; save the file as UTF-8")
        return text.replace("\r\n", "\n")
