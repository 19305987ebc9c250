"""What a file format must provide."""

import abc
import codecs
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

MAX_RECORD_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class Part:
    """Piece `index` of a file cut into `count`. The format says what that covers, so cutting opens no file."""

    path: str
    index: int = 0
    count: int = 1

    def range_of(self, total: int) -> tuple[int, int]:
        """This part's share of `total` bytes or records."""
        return total * self.index // self.count, total * (self.index + 1) // self.count


@dataclasses.dataclass(frozen=True)
class BadRecord:
    """A fault that the record's bytes alone determine, so every host would skip it alike."""

    reason: str


TOO_LARGE = BadRecord(f"it is larger than {MAX_RECORD_BYTES >> 20} MiB; cut it into several documents")

# Named fields, or the text itself in a format that has no fields.
Record = Mapping[str, Any] | str | BadRecord


class Format(abc.ABC):
    name: str
    file_names: re.Pattern[str]  # Searched in the lower-case name.
    divisible = True

    @abc.abstractmethod
    def recognises(self, head: bytes) -> bool:
        """Whether a file that starts so is in this format. Asked only if the name does not tell."""

    @abc.abstractmethod
    def read(self, part: Part) -> Iterator[Record]:
        """The part's records in order. Raises DataError if the file as a whole is damaged."""

    @abc.abstractmethod
    def records_before(self, part: Part) -> int:
        """How many records the file's earlier parts hold."""

    def describe_record(self, path: str, record: int) -> str:
        return f"record {record}"


def text_encoding(head: bytes) -> tuple[str, int]:
    """The encoding that a byte-order mark announces, else UTF-8, and the length of the mark."""
    marks = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
    return next(((encoding, len(mark)) for mark, encoding in marks.items() if head.startswith(mark)), ("utf-8", 0))


def head_as_text(head: bytes) -> str:
    encoding, mark_bytes = text_encoding(head)
    return head[mark_bytes:].decode(encoding, "replace")
