"""Plain text: a document per file, per line, or between blank lines or delimiters."""

import itertools
import re
from collections.abc import Iterable, Iterator

from maxdata.data.formats.base import Format, Part, ReadOptions
from maxdata.data.formats.encodings import head_as_text, text_encoding, utf8_chunks
from maxdata.data.formats.lines import LineFormat, is_record, read_lines, split_chunks
from maxdata.data.formats.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Record

_BLANK_LINE = re.compile(rb"(?<=\n)[ \t]+(?=\n)")


class Text(Format):
    name = "text"
    file_names = re.compile(r"\.(txt|text|md|rst|html?|py)$")
    streamed = False

    def recognises(self, head: bytes) -> bool:
        return "\0" not in head_as_text(head)

    def with_options(self, options: ReadOptions) -> Format:
        if options.text_delimiter or options.text_split == "blank_line":
            return _Sections()
        return _Lines() if options.text_split == "line" else self

    def read(self, part: Part) -> Iterator[Record]:
        content = b""
        if part.size <= MAX_RECORD_BYTES:
            with part.open_stream() as stream:
                while len(content) <= MAX_RECORD_BYTES and (more := stream.read(max(len(content), part.size + 1))):
                    content += more
        if max(len(content), part.size) > MAX_RECORD_BYTES:
            yield BadRecord(f"{TOO_LARGE.reason} with text_split or text_delimiter", TOO_LARGE.kind)
        else:
            yield _decode(content)


class _Lines(LineFormat):
    name = Text.name

    @staticmethod
    def lines(part: Part) -> Iterator[bytes | None]:
        for line in read_lines(part):
            yield from [None] if line is None else line.removesuffix(b"\r").split(b"\r")

    def parse(self, line: bytes) -> Record:
        return _decode(line)


class _Sections(Format):
    name = Text.name

    def read(self, part: Part) -> Iterator[Record]:
        delimiter = part.options.text_delimiter.encode()
        with part.open_stream() as stream:
            chunks = _with_plain_line_ends(utf8_chunks(stream), empties_blank_lines=not delimiter)
            for section in filter(is_record, split_chunks(chunks, delimiter or b"\n\n")):
                yield TOO_LARGE if section is None else _decode(section.strip(b"\n"))


def _with_plain_line_ends(chunks: Iterable[bytes], empties_blank_lines: bool) -> Iterator[bytes]:
    held = b""  # White space, whose meaning depends on what follows.
    for chunk in itertools.chain(chunks, [None]):
        content = held + (chunk or b"")
        cut = len(content) if chunk is None else max(len(content.rstrip()), len(content) - 4096)
        cut -= chunk is not None and content[cut - 1 : cut] == b"\r"
        content, held = content[:cut].replace(b"\r\n", b"\n").replace(b"\r", b"\n"), content[cut:]
        yield _BLANK_LINE.sub(b"", content) if empties_blank_lines else content


def _decode(content: bytes) -> Record:
    encoding, mark_bytes = text_encoding(content)
    try:
        text = content[mark_bytes:].decode(encoding)
    except UnicodeDecodeError as error:
        return BadRecord(f"byte {error.start + mark_bytes} is not valid {encoding}; save the file as UTF-8")
    if "\0" in text[:4]:
        return BadRecord("it looks like UTF-32, or UTF-16 without a byte-order mark; save the file as UTF-8")
    return text.replace("\r\n", "\n")
