"""Reads of known ranges, for formats that have an index. They are few and large, as an object store likes them."""

import itertools
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from maxdata.data.formats.records import DamagedFile

_RUN_BYTES = 2**22


def read_range(file: BinaryIO, start: int, stop: int) -> bytes:
    """The caller has checked the range against the file's size."""
    file.seek(start)
    content = file.read(stop - start)
    if len(content) < stop - start:
        raise DamagedFile("it is cut short")
    return content


def read_spans(file: BinaryIO, starts: np.ndarray, stops: np.ndarray) -> Iterator[memoryview]:
    """Neighbours are fetched together."""
    is_apart = (starts[1:] != stops[:-1]) | (stops[1:] // _RUN_BYTES != starts[:-1] // _RUN_BYTES)
    edges = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(starts)] if len(starts) else []
    for first, last in itertools.pairwise(edges):
        base = int(starts[first])
        run = memoryview(read_range(file, base, int(stops[last - 1])))
        for start, stop in zip(starts[first:last].tolist(), stops[first:last].tolist(), strict=True):
            yield run[start - base : stop - base]
