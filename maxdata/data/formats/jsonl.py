"""JSON Lines: one object per line."""

import json
import re
from collections.abc import Iterator

import orjson

from maxdata.data.formats.base import Part
from maxdata.data.formats.encodings import head_as_text
from maxdata.data.formats.json_array import JsonArray, holds_array
from maxdata.data.formats.lines import LineFormat
from maxdata.data.formats.records import BadRecord, Record
from maxdata.errors import DataError


class JsonLines(LineFormat):
    name = "jsonl"
    file_names = re.compile(r"\.(jsonl|ndjson|jsonlines|json)([-_.]?\d[\w-]*)?$")

    def recognises(self, head: bytes) -> bool:
        return re.match(r'\s*\{\s*"(?:[^"\\]|\\.)*"\s*:', head_as_text(head)) is not None

    def read(self, part: Part) -> Iterator[Record]:
        if not _is_array(part):
            return super().read(part)
        if part.count > 1:
            raise DataError(f"{part.path} is one JSON array. Set grain_file_type=json, or end its name in .json.")
        return JsonArray().read(part)

    def describe_record(self, part: Part, record: int) -> str:
        return f"record {record}" if _is_array(part) else super().describe_record(part, record)

    def parse(self, line: bytes) -> Record:
        try:
            value = orjson.loads(line)
        except orjson.JSONDecodeError as refusal:
            # Python's own writer emits NaN and unpaired surrogates, which only its own reader takes.
            try:
                if re.search("depth|recursion", refusal.msg):  # Python's own limit varies with its version.
                    raise RecursionError
                value = json.loads(line.decode("utf-8-sig"))
            except UnicodeDecodeError as error:
                return BadRecord(f"byte {error.start} of the line is not valid UTF-8; save the file as UTF-8")
            except RecursionError:
                return BadRecord("it is not valid JSON, or nests more than about 1,000 levels deep")
            except ValueError as error:
                cause = (
                    f"{error.msg.removesuffix(' at')} at column {error.colno}"
                    if isinstance(error, json.JSONDecodeError)
                    else error
                )
                start = line[:60].decode(errors="replace")
                return BadRecord(f"it is not valid JSON ({cause}): {start!r}; write one whole object per line")
        if not isinstance(value, dict):
            return BadRecord(f"it is a JSON {type(value).__name__}, not an object; write one object per line")
        return value


def _is_array(part: Part) -> bool:
    """Among many files, small ones are not opened when they are listed."""
    with part.open_stream() as stream:
        return holds_array(part.path, stream.read1(4096))
