"""Parses tf.Example with protobuf alone, from a description of its few messages."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from maxdata.data.formats.records import BadRecord, Record

_Field = descriptor_pb2.FieldDescriptorProto
_Messages = dict[str, list[tuple[str, Any, Any]]]  # Each field's name, label, and type or message; numbered from 1.

INTEGERS = (_Field.LABEL_REPEATED, _Field.TYPE_INT64)

_MESSAGES: _Messages = {
    "Bytes": [("value", _Field.LABEL_REPEATED, _Field.TYPE_BYTES)],
    "Floats": [("value", _Field.LABEL_REPEATED, _Field.TYPE_FLOAT)],
    "Integers": [("value", *INTEGERS)],
    "Feature": [(name.lower(), _Field.LABEL_OPTIONAL, name) for name in ("Bytes", "Floats", "Integers")],
    "Entry": [("name", _Field.LABEL_OPTIONAL, _Field.TYPE_STRING), ("feature", _Field.LABEL_OPTIONAL, "Feature")],
    "Features": [("entries", _Field.LABEL_REPEATED, "Entry")],
    "Example": [("features", _Field.LABEL_OPTIONAL, "Features")],
}


@functools.cache
def example_class() -> Any:
    return message_class(_MESSAGES, "Example")


def message_class(messages: _Messages, wanted: str) -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in messages.items():
        described = file.message_type.add(name=message_name)
        for number, (name, label, kind) in enumerate(fields, 1):
            typed: Any = {"type": _Field.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            described.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()  # Our own, so that it cannot clash with TensorFlow's.
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(wanted))


class _Features(Mapping[str, Any]):
    """Converts a feature only when it is asked for."""

    def __init__(self, example: Any) -> None:
        self._features = {entry.name: entry.feature for entry in example.features.entries}

    def __getitem__(self, name: str) -> Any:
        feature = self._features[name]
        if feature.HasField("bytes"):
            return b"\n".join(feature.bytes.value)
        if feature.HasField("floats"):
            return np.array(feature.floats.value, np.float32)
        return np.array(feature.integers.value, np.int64)

    def __contains__(self, name: object) -> bool:
        return name in self._features

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)


def parse_example(payload: bytes) -> Record:
    try:
        features = _Features(example_class().FromString(payload))
    except message.DecodeError:
        features = None
    return features or BadRecord(f"it is not a tf.Example with features: {payload[:40]!r}")
