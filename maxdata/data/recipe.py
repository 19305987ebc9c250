"""Turns a split's records into the bytes of its block."""

import dataclasses
import os
from collections import Counter
from typing import Any

import numpy as np

from maxdata.data.blocks import Fault, encode_block
from maxdata.data.formats import FORMATS, BadRecord, Record
from maxdata.data.splits import Split, name_files
from maxdata.data.tokenizers import Tokenizer
from maxdata.errors import DataError

_ID_LIMIT = 2**31


class _Unusable(Exception):
    """The record cannot be trained on; the argument says why."""


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything but the files that decides a block's tokens."""

    role: str  # "train" or "eval": which keys the messages name.
    columns: tuple[str, ...]
    tokenizer: Tokenizer | None  # None if the records hold ids.
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    vocab_size: int | None = None  # Ids from records must be below it.

    def identity(self) -> dict[str, Any]:
        return {
            "data_columns": list(self.columns),
            "tokenizer": self.tokenizer.digest if self.tokenizer else None,
            "bos": list(self.before),
            "eos": list(self.after),
            "vocab_size": self.vocab_size,
        }

    def build(self, split: Split) -> bytes:
        tally: Counter[str] = Counter()
        first_fault = None
        contents: list[Any] = []  # Texts, or arrays of ids.
        places = []
        for file_index, records in enumerate(_read(split)):
            for record_index, record in enumerate(records):
                try:
                    content = self._text(record, tally) if self.tokenizer else self._ids(record)
                except _Unusable as reason:
                    tally["bad_records"] += 1
                    first_fault = first_fault or Fault(file_index, record_index, str(reason))
                    continue
                contents.append(content)
                places.append((file_index, record_index))

        bodies = _encode(self.tokenizer, contents, split) if self.tokenizer and contents else contents
        before, after = np.array(self.before, np.int32), np.array(self.after, np.int32)
        runs, index = [np.empty(0, np.int32)], []
        for content, body, place in zip(contents, bodies, places, strict=True):
            length = len(before) + len(body) + len(after)
            if len(content) and len(body) and length > 1:
                runs += [before, body, after]
                index.append((length, *place))
        tokens = np.concatenate(runs, dtype=np.int32)
        tally.update(documents=len(index), tokens=len(tokens), empty_records=len(contents) - len(index))
        return encode_block(tokens, np.array(index).reshape(-1, 3), tally, first_fault)

    def _values(self, record: Record) -> list[tuple[str, Any]]:
        if isinstance(record, BadRecord):
            raise _Unusable(record.reason)
        if isinstance(record, str):
            return [("the file", record)]
        try:
            return [(f"column {column!r}", record[column]) for column in self.columns]
        except KeyError as error:
            present = ", ".join(map(repr, sorted(record)))[:300] or "none"
            raise _Unusable(
                f"it has no column {error}. Its columns are {present}; name one in {self.role}_data_columns"
            ) from None

    def _text(self, record: Record, tally: Counter[str]) -> str:
        texts = []
        for name, value in self._values(record):
            if isinstance(value, bytes):
                try:
                    value = value.decode()
                except UnicodeDecodeError as error:
                    raise _Unusable(f"{name} is not valid UTF-8 at byte {error.start}") from None
            if not isinstance(value, str):
                hint = f"; for ids, set tokenize_{self.role}_data=false" if isinstance(value, list | np.ndarray) else ""
                raise _Unusable(f"{name} holds {_excerpt(value)}, not text{hint}")
            texts.append(value)
        text = "\n".join(filter(None, texts))
        try:
            text.encode()
        except UnicodeEncodeError:
            tally["repaired_records"] += 1
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return text

    def _ids(self, record: Record) -> np.ndarray:
        runs = []
        for name, value in self._values(record):
            ids = _as_ids(value, is_whole_file=isinstance(record, str))
            if ids is None:
                hint = f"; for text, set tokenize_{self.role}_data=true" if isinstance(value, str | bytes) else ""
                raise _Unusable(f"{name} holds {_excerpt(value)}, not a list of token ids{hint}")
            limit = self.vocab_size or _ID_LIMIT
            if len(ids) and (ids.min() < 0 or ids.max() >= limit):
                wrong = ids[(ids < 0) | (ids >= limit)][0]
                raise _Unusable(f"{name} has token id {wrong}, outside 0 to {limit - 1}; check the ids and vocab_size")
            runs.append(ids.astype(np.int32))
        return np.concatenate(runs)


def _read(split: Split) -> list[list[Record]]:
    parts = []
    for file, part in split:
        try:
            parts.append(list(FORMATS[file.format].read(part)))
            size = os.path.getsize(part.path)
        except OSError as error:
            raise DataError(f"Cannot read {part.path}: {error.strerror}.\nMend that, then run again.") from None
        if size != file.size:
            raise DataError(f"{part.path} changed from {file.size} to {size} bytes while in use. Put it back.")
    return parts


def _encode(tokenizer: Tokenizer, texts: list[str], split: Split) -> list[np.ndarray]:
    try:
        return tokenizer.encode(texts)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise DataError(f"Cannot tokenize {name_files(split)}: {error}\nCheck tokenizer_path.") from None


def _as_ids(value: Any, is_whole_file: bool) -> np.ndarray | None:
    try:
        ids = np.array(value.replace(",", " ").split(), np.int64) if is_whole_file else np.array(value)
    except (ValueError, OverflowError):
        return None
    # Among integers, NumPy takes true and false for 1 and 0.
    has_switches = isinstance(value, list) and bool in map(type, value)
    return ids if ids.ndim == 1 and not has_switches and (ids.dtype.kind in "iu" or not len(ids)) else None


def _excerpt(value: Any) -> str:
    return "null" if value is None else repr(value[:40] if isinstance(value, str | bytes | list) else value)[:60]
