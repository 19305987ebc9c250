"""Decodes the samples of an MDS shard."""

import functools
import json
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from maxdata.data.formats.base import Part
from maxdata.data.formats.records import BadRecord, DamagedFile, Record
from maxdata.errors import DataError

_Decoder = Callable[[memoryview], Any]

_DTYPE_OF_CODE = {
    bits + kind: f"{name}{bits}"
    for bits in (8, 16, 32, 64)
    for kind, name in enumerate(("uint", "int", "float"))
    if (name, bits) != ("float", 8)
}


def _text(value: memoryview) -> str:
    return str(value, "utf-8")


def _scalar(dtype: str, value: memoryview) -> Any:
    return np.frombuffer(value, dtype).item()


def _array(dtype: str, shape: str, value: memoryview) -> np.ndarray:
    """What the encoding's name leaves open is stored ahead of the values."""
    if not dtype:
        dtype, value = _DTYPE_OF_CODE[value[0]], value[1:]
    if shape:
        return np.frombuffer(value, dtype).reshape([int(length) for length in shape.split(",")])
    axes, width = value[0] >> 2, 1 << (value[0] & 3)
    lengths = np.frombuffer(value, f"<u{width}", axes, 1).tolist()
    return np.frombuffer(value[1 + axes * width :], dtype).reshape(lengths)


_DECODERS: dict[str, _Decoder] = {
    "bytes": bytes,
    "str": _text,
    "json": lambda value: json.loads(_text(value)),  # Its writer is Python's, which emits NaN.
    "int": functools.partial(_scalar, "int64"),
    "str_int": lambda value: int(_text(value)),
    "str_float": lambda value: float(_text(value)),
    "str_decimal": _text,
    **{dtype: functools.partial(_scalar, dtype) for dtype in _DTYPE_OF_CODE.values()},
}


def _decoder(encoding: str) -> _Decoder | None:
    kind, dtype, shape = [*encoding.split(":", 2), "", ""][:3]
    if kind == "ndarray" and dtype in ("", *_DTYPE_OF_CODE.values()):
        return functools.partial(_array, dtype, shape)
    return _DECODERS.get(encoding)


class Columns:
    """Decodes only those that are asked for; where none is named, all that can be."""

    def __init__(self, config: bytes, part: Part) -> None:
        self._columns = _parse_config(config)
        self._variable_sizes = struct.Struct(f"<{sum(size is None for _, _, size in self._columns)}I")
        encodings = {name: encoding for name, encoding, _ in self._columns}
        self._decoders = {name: _decoder(encoding) for name, encoding in encodings.items()}
        self._missing: BadRecord | None = None
        if part.options.columns is None:
            return
        needed = set()
        for column in part.options.columns_among(list(encodings)):
            holders = {column} & encodings.keys() or {name for name in encodings if column.startswith(f"{name}.")}
            if not holders:
                self._missing = self._missing or part.options.missing(column, encodings)
            needed |= holders
        self._decoders = {name: self._decoders[name] for name in sorted(needed)}
        for name in (name for name, decoder in self._decoders.items() if not decoder):
            why = "is never opened, because a pickle can run code" if encodings[name] == "pkl" else "is not read"
            raise DataError(
                f"{part.path}: column {name!r} has the encoding {encodings[name]!r:.40}, which {why}.\n"
                f"Write it as str, json or ndarray, or name another column in {part.options.columns_key}."
            )

    def decode(self, sample: memoryview) -> Record:
        if self._missing:
            return self._missing
        at = self._variable_sizes.size
        if len(sample) < at:
            return BadRecord("it is too short to hold its columns")
        variable = iter(self._variable_sizes.unpack_from(sample))
        sizes = [next(variable) if size is None else size for _, _, size in self._columns]
        if at + sum(sizes) != len(sample):
            return BadRecord("the sizes of its columns do not add up to its own")
        record = {}
        for (name, encoding, _), size in zip(self._columns, sizes, strict=True):
            if decoder := self._decoders.get(name):
                try:
                    record[name] = decoder(sample[at : at + size])
                except (ValueError, LookupError, OverflowError, RecursionError) as error:
                    return BadRecord(f"its column {name!r} is not valid {encoding} ({str(error)[:100]})")
            at += size
        return record


def _parse_config(content: bytes) -> list[tuple[str, str, int | None]]:
    """Each column's name, encoding, and size if that is fixed."""
    try:
        config = json.loads(content)
        columns = list(zip(config["column_names"], config["column_encodings"], config["column_sizes"], strict=True))
    except (ValueError, KeyError, TypeError, RecursionError):
        columns = []
    is_sound = all(
        isinstance(name, str) and isinstance(encoding, str) and (size is None or (isinstance(size, int) and size >= 0))
        for name, encoding, size in columns
    )
    if not columns or not is_sound:
        raise DamagedFile("its list of columns cannot be read")
    return columns
