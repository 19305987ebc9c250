"""Records of token ids: the fields that mark some as not to be trained, and the documents that a record holds."""

import dataclasses
import itertools
from collections.abc import Mapping

import numpy as np

from maxdata.data.formats import IdsInPlace

NOT_IN_PLACE = -1
_IGNORED_LABEL = -100


@dataclasses.dataclass(frozen=True)
class MarkedIds(IdsInPlace):
    unwanted: np.ndarray  # For each id, whether it is no target.
    segments: np.ndarray  # As in attention_mask: 0 for padding, and the same number for the ids of one document.


def with_marks(ids: np.ndarray, marks: Mapping[str, np.ndarray]) -> IdsInPlace:
    """`marks` are by field. Raises ValueError with the field and what is wrong with it."""
    unwanted, segments = np.zeros(len(ids), bool), np.ones(len(ids), int)
    for name, values in marks.items():
        if len(values) != len(ids):
            raise ValueError(name, f"has {len(values)} values for {len(ids)} ids")
        if name == "labels":
            unwanted |= _ignored(ids, values)
        elif name == "attention_mask":
            segments = values
        elif np.isin(values, (0, 1)).all():
            unwanted |= values == 0
        else:
            raise ValueError(name, "has values other than 0 and 1")
    unwanted |= segments == 0
    unwanted[1:] |= segments[1:] != segments[:-1]
    return MarkedIds(ids, NOT_IN_PLACE, unwanted, segments) if unwanted.any() else IdsInPlace(ids, NOT_IN_PLACE)


def separated(record: IdsInPlace, separator_id: int | None) -> list[IdsInPlace]:
    if separator_id is None:
        return [record]
    edges = [0, *(np.flatnonzero(record.ids[:-1] == separator_id) + 1).tolist(), len(record.ids)]
    return [_run(record, *span) for span in itertools.pairwise(edges)]


def without_padding(record: MarkedIds) -> list[IdsInPlace]:
    """No token sees padding, or another of the documents that were packed into the record."""
    edges = [0, *(np.flatnonzero(np.diff(record.segments)) + 1).tolist(), len(record.ids)]
    runs = [_run(record, start, stop) for start, stop in itertools.pairwise(edges) if record.segments[start]]
    return runs or [_run(record, 0, 0)]


def _run(record: IdsInPlace, start: int, stop: int) -> IdsInPlace:
    if isinstance(record, MarkedIds):
        return MarkedIds(record.ids[start:stop], NOT_IN_PLACE, record.unwanted[start:stop], record.segments[start:stop])
    step = 0 if record.offset == NOT_IN_PLACE else record.ids.itemsize
    return IdsInPlace(record.ids[start:stop], record.offset + step * start)


def _ignored(ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Labels stand beside their own ids, as in Transformers, or each beside the id before."""
    ignored = labels == _IGNORED_LABEL
    if (ignored | (labels == ids)).all():
        return ignored
    if (ignored[:-1] | (labels[:-1] == ids[1:])).all():
        return np.append(False, ignored[:-1])
    raise ValueError("labels", f"has values that are neither {_IGNORED_LABEL} nor the record's ids")
