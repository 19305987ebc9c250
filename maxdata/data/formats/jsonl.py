"""JSON Lines: one object per line. Blank lines are not records."""

import functools
import itertools
import json
import os
import re
from collections.abc import Iterator

import orjson

from maxdata.data.formats.base import TOO_LARGE, BadRecord, Format, Part, Record, head_as_text
from maxdata.data.formats.lines import read_lines
from maxdata.errors import DataError

_LINE_COUNT_BYTES = 2**24


class JsonLines(Format):
    name = "jsonl"
    file_names = re.compile(r"\.(jsonl|ndjson|jsonlines|json)([-_.]?\d[\w-]*)?$")

    def recognises(self, head: bytes) -> bool:
        return re.match(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:', head_as_text(head)) is not None

    def read(self, part: Part) -> Iterator[Record]:
        with open(part.path, "rb") as file:
            if re.match(r"\s*\[\s*\{", head_as_text(file.read(4096))):
                raise DataError(f"{part.path} is one JSON array. Write one object per line, as `jq -c '.[]'` does.")
        return (TOO_LARGE if line is None else _parse(line) for line in read_lines(part) if _is_record(line))

    def records_before(self, part: Part) -> int:
        modified = os.stat(part.path).st_mtime_ns
        return sum(_count_records(Part(part.path, index, part.count), modified) for index in range(part.index))

    def describe_record(self, path: str, record: int) -> str:
        count = os.path.getsize(path) // _LINE_COUNT_BYTES + 1
        lines = itertools.chain.from_iterable(read_lines(Part(path, index, count)) for index in range(count))
        numbers = (number for number, line in enumerate(lines, 1) if _is_record(line))
        return f"record {record} (line {next(itertools.islice(numbers, record, None))})"


def _is_record(line: bytes | None) -> bool:
    return line is None or (line != b"" and not line.isspace())


@functools.lru_cache(maxsize=2**16)
def _count_records(part: Part, modified: int) -> int:
    return sum(map(_is_record, read_lines(part)))


def _parse(line: bytes) -> Record:
    try:
        value = orjson.loads(line)
    except orjson.JSONDecodeError:
        # Python's own writer emits NaN and unpaired surrogates, which only its own reader takes.
        try:
            value = json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            return BadRecord(f"byte {error.start} of the line is not valid UTF-8; save the file as UTF-8")
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            start = line[:60].decode(errors="replace")
            return BadRecord(f"it is not valid JSON ({cause}): {start!r}; write one whole object per line")
    if not isinstance(value, dict):
        return BadRecord(f"it is a JSON {type(value).__name__}, not an object; write one object per line")
    return value
