"""Notices when a file that passes for plain text holds records, a table or markup."""

import csv
import io
import itertools
import json
import re
from typing import Any

from maxdata.data.formats.base import FORMATS, Format, ReadOptions
from maxdata.errors import DataError
from maxdata.storage.text import head_as_text

_WRITTEN_BY_HAND = (".md", ".rst", ".html", ".htm", ".py")  # These may start with anything.
_PLAIN_NAME = re.compile(r"[^.]*|.*\.(txt|text)")
_JSON_START = re.compile(r'\s*((\[\s*)?\{|\[)\s*"')
_OBJECT_LINE = re.compile(r'^\{"[^"\n]*": ?.*\}[ \r]*$', re.MULTILINE)
# JSON, markup, WARC, or a first line with a tab or a delimiter that no space follows.
_SUSPICIOUS_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*+(?:[{\[<]|WARC/|(?:[^\t\n,;|]++|[,;|] )*+(?:\t|[,;|][^\r\n]))")
_PYTHON_DICTS = re.compile(r"\s*(\{'\w+': .*\}\s*\n|\[?\{'\w+': .{2000})")
_NESTED_TAGS = re.compile(r"\s*<[A-Za-z][^<>]*>\s*\n\s*<([A-Za-z][\w:-]*)[^<>]*>.*?</\1>", re.DOTALL)
_HEADER = re.compile(r'("?\w*"?([,;|\t]))(?:"?[^\W\d][\w.-]*(?: [\w.-]+){0,2}"?(?:\2|(?=[\r\n])))+[\r\n]')
_LEAST_CUT_BYTES = 4000  # A head this long may end within a record.
_MOST_TITLE_ROWS, _TITLE_BYTES = 5, 512
_LEAST_ROWS, _LEAST_ROWS_WITHOUT_HEADER = 3, 5
_AS_TEXT = "To train on it as it stands, set grain_file_type=text."


def is_plainly_prose(head: bytes, options: ReadOptions) -> bool:
    """A quick test that spares most files the closer looks below."""
    start = head[:_TITLE_BYTES].lower()
    has_column = any(column.encode() in start for column in _wanted(options))
    return not (has_column or b"\0" in head or b'\n{"' in start or _SUSPICIOUS_START.match(head))


def _wanted(options: ReadOptions) -> list[str]:
    return [column.lower() for column in options.expected_columns or options.columns or ()]


def records_behind_text(name: str, head: bytes) -> Format | None:
    """The kind of JSON that it holds, if it plainly does. `name` is in lower case."""
    text = head_as_text(head)
    if name.endswith(_WRITTEN_BY_HAND):
        return None
    objects = len(_OBJECT_LINE.findall(text))
    if objects > 1 and 2 * objects > len(text.strip().splitlines()):  # The other lines are then bad records.
        return FORMATS["jsonl"]
    if not _JSON_START.match(text):
        return None
    text = text.lstrip()
    try:
        _, end = json.JSONDecoder(strict=False).raw_decode(text)
        if text[end:].lstrip()[:1] not in ("", "{", "["):  # Prose that starts with an example.
            return None
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated") or error.pos + 32 > len(text)
        if not is_cut or len(head) < _LEAST_CUT_BYTES:
            return None
    except (RecursionError, ValueError):
        return None
    return FORMATS["json" if FORMATS["json"].recognises(head) or text.startswith("[") else "jsonl"]


def table_behind_text(path: str, name: str, head: bytes, options: ReadOptions) -> Format | None:
    """The format of a table whose header names a wanted column. Any other table is refused."""
    if not _PLAIN_NAME.fullmatch(name) and not name.endswith((".dat", ".data", ".tab")):
        return None
    text = head_as_text(head)
    header = _HEADER.match(text)
    is_cut, lines = len(head) >= _LEAST_CUT_BYTES, text.splitlines(keepends=True)
    for place, delimiter in itertools.product(range(min(len(lines), _MOST_TITLE_ROWS + 1)), "\t,;|"):
        cells = [cell.strip().strip('"').lower() for cell in lines[place].split(delimiter)]
        if len(cells) > 1 and any(column in cells for column in _wanted(options)):
            is_sure = header and not place  # Otherwise the line may be prose that lists the word.
            if is_sure or _even_rows("".join(lines[place:]), delimiter, is_cut) >= _LEAST_ROWS:
                return FORMATS["tsv" if delimiter == "\t" else "csv"]
    if (header and _even_rows(text, header[2], is_cut) >= _LEAST_ROWS) or (
        not options.wants_ids and "\t" in text and _even_rows(text, "\t", is_cut) >= _LEAST_ROWS_WITHOUT_HEADER
    ):
        raise DataError(
            f"{path} holds a table, not plain text. Its first row is {lines[0].rstrip()[:80]!r}.\n"
            f"Give it a header if it has none, and name the column in {options.columns_key}. {_AS_TEXT}"
        )
    return None


def _even_rows(text: str, delimiter: str, is_cut: bool) -> int:
    """How many rows there are, if all have the same several cells. Indented lines are no rows."""
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, quoting=quoting, skipinitialspace=True)
    rows = list(filter(None, reader))
    rows = rows[:-1] if is_cut else rows
    is_even = len(set(map(len, rows))) == 1 and len(rows[0]) > 1 and all(row[0].strip() for row in rows[1:])
    return len(rows) if is_even else 0


def refuse_markup(path: str, name: str, head: bytes) -> None:
    if name.endswith(_WRITTEN_BY_HAND):
        return
    text = head_as_text(head)
    if re.match(r"\s*(<\?xml[^>]*>\s*)?<mediawiki\b", text):
        raise DataError(
            f"{path} is a MediaWiki XML dump, whose pages are in wiki markup.\n"
            "Run WikiExtractor on it, and name the folder that it writes."
        )
    is_xml = re.match(r"\s*<" if name.endswith(".xml") else r"\s*<\?xml\b", text)
    is_plain = _PLAIN_NAME.fullmatch(name)
    if is_xml or (is_plain and _NESTED_TAGS.match(text)):
        raise DataError(f"{path} holds XML or HTML, not plain text.\nWrite its documents as JSON Lines. {_AS_TEXT}")
    if is_plain and _PYTHON_DICTS.match(text):
        raise DataError(f"{path} holds printed Python dicts, not plain text.\nWrite them with json.dumps. {_AS_TEXT}")
