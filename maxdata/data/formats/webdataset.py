"""WebDataset's samples: neighbours in an archive, such as 0001.txt and 0001.json, whose endings name their fields."""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from maxdata.data.formats.base import ReadOptions
from maxdata.data.formats.records import BadRecord, Record
from maxdata.data.formats.text import decode_record

_TEXT_ENDINGS = ("txt", "text")
_RECORD_ENDINGS = frozenset({"jsonl", "ndjson", "csv", "tsv"})
# A file of text or code beside one of the same name is still a file of its own, unless the other is one of these.
_SAMPLE_ENDINGS = {"json", "cls", "npy", "pyd", "pth", "jpg", "jpeg", "png", "webp", "wav", "flac", "mp3", "mp4"}


def split_name(name: str) -> tuple[str, str]:
    """The sample's key and the field's name, which starts at the first dot of the last component."""
    folder, slash, base = name.rpartition("/")
    key, _, ending = base.partition(".")
    return folder + slash + key, ending.lower()


def is_sample(fields: Mapping[str, bytes], options: ReadOptions) -> bool:
    if options.text_split != "file" or options.text_delimiter:  # Then a .txt is many records.
        return False
    wanted = [column for column in options.expected_columns or options.columns or () if column != "text"]
    if any(f"{column}.".startswith(f"{ending}.") for column in wanted for ending in fields):
        return True
    if len(fields) == 1:
        return "npy" in fields
    kinds = [ending.rpartition(".")[2] for ending in fields]
    if sum(kind in _TEXT_ENDINGS for kind in kinds) > 1 or not _RECORD_ENDINGS.isdisjoint(kinds):
        return False  # As a sample, only one of them would be read.
    has_one_text = sum(kind in (*_TEXT_ENDINGS, "json") for kind in kinds) == 1
    is_all_json = set(kinds) == {"json"}  # Such as shards named c4.001.json.
    endings = set(kinds) if has_one_text else set(fields)
    return not is_all_json and bool(endings & _SAMPLE_ENDINGS)


def read_sample(fields: Mapping[str, bytes], options: ReadOptions) -> Record:
    """`text` is the .txt, or the ids of the .npy. The fields of the .json can be named with or without `json.`."""
    sample: dict[str, Any] = {}
    for ending, content in fields.items():
        try:
            sample[ending] = _decode(ending.rpartition(".")[2], content, options)
        except (ValueError, EOFError, RecursionError, MemoryError) as error:
            return BadRecord(f"its .{ending} file cannot be read ({error})")
    inner = sample["json"] if isinstance(sample.get("json"), dict) else {}
    main = next((ending for ending in ("npy", *_TEXT_ENDINGS) if not isinstance(sample.get(ending, b""), bytes)), None)
    return inner | ({"text": sample[main]} if main else {}) | sample


def _decode(ending: str, content: bytes, options: ReadOptions) -> Any:
    if ending == "npy" and options.wants_ids:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    if ending not in (*_TEXT_ENDINGS, "json"):
        return content
    text = decode_record(content)
    if isinstance(text, BadRecord):
        raise ValueError(text.reason)
    return json.loads(text) if ending == "json" else text
