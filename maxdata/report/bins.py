"""Any number of records in a fixed room: neighbours share a bin, which keeps their mean and their extremes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

CAPACITY = 2048

_FOLDS = (np.add, np.add, np.fmin, np.fmax)  # Of a table's rows: count, sum, lowest, highest.
_EMPTY = np.array([[0], [0], [np.nan], [np.nan]])

Record = dict[str, Any]
Curve = dict[str, list[float | None]]


class Bins:
    """Takes records from the newest to the oldest. When it is full, each two bins become one."""

    def __init__(self) -> None:
        self.records, self.width = 0, 1
        self.tables: dict[str, np.ndarray] = {}

    def add(self, records: Sequence[Record], keys: Iterable[str]) -> None:
        if not records:
            return
        while self.records + len(records) > self.width * CAPACITY:
            self.width *= 2
            for table in self.tables.values():
                table[:, : CAPACITY // 2], table[:, CAPACITY // 2 :] = _folded(table, range(0, CAPACITY, 2)), _EMPTY
        bins, starts = np.unique((self.records + np.arange(len(records))) // self.width, return_index=True)
        self.records += len(records)
        for key in ("step", *keys):
            if key not in self.tables:
                self.tables[key] = np.tile(_EMPTY, CAPACITY)
            values = _column(records, key)
            added = _folded([~np.isnan(values) * 1.0, np.nan_to_num(values), values, values], starts)
            for fold, row, more in zip(_FOLDS, self.tables[key], added, strict=True):
                row[bins] = fold(row[bins], more)

    def count(self, key: str) -> int:
        return int(self.tables[key][0].sum()) if key in self.tables else 0

    def total(self, key: str) -> float:
        return float(self.tables[key][1].sum()) if key in self.tables else 0.0

    def coarse(self, key: str, points: int = CAPACITY) -> np.ndarray:
        """Counts, sums, lows and highs of at most so many bins, the oldest first."""
        used = -(-self.records // self.width)
        if key not in self.tables:
            return np.empty((4, 0))
        return _folded(self.tables[key][:, :used], range(0, used, -(-used // points)))[:, ::-1]

    def curve(self, key: str, points: int = CAPACITY) -> Curve | None:
        """Bins without a finite value are left out. `low` and `high` are there if a bin holds several values."""
        if not self.count(key):
            return None
        table = self.coarse(key, points)
        counts, sums, lows, highs = table[:, table[0] > 0]
        extremes = {"low": rounded(lows), "high": rounded(highs)} if counts.max() > 1 else {}
        return {"x": self.steps(points)[table[0] > 0].tolist(), "y": rounded(sums / counts)} | extremes

    def steps(self, points: int = CAPACITY) -> np.ndarray:
        """The middle of each bin."""
        return self.coarse("step", points)[2:].mean(axis=0).astype(np.int64)


def rounded(values: np.ndarray) -> list[float | None]:
    return [float(f"{value:.5g}") if np.isfinite(value) else None for value in values.tolist()]


def _folded(table: Any, starts: Any) -> np.ndarray:
    return np.array([fold.reduceat(row, starts) for fold, row in zip(_FOLDS, table, strict=True)])


def _column(records: Sequence[Record], key: str) -> np.ndarray:
    """NaN where a record has no finite number."""
    values = list(map(dict.get, records, itertools.repeat(key)))
    try:
        column = np.fromiter(values, float, len(values))
    except (TypeError, ValueError):
        column = np.array([value if isinstance(value, int | float) else None for value in values], float)
    return np.where(np.isfinite(column), column, np.nan)
