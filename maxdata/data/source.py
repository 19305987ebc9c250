"""The rows of one source, epoch after epoch."""

import bisect
import dataclasses
from collections import Counter

import numpy as np

from maxdata.config import DataConfig, SourceConfig
from maxdata.data.source_blocks import SourceBlocks
from maxdata.data.survey import Survey
from maxdata.data.windows import Ledger, Window, cut_epoch, splits_in_slots
from maxdata.errors import DataError

_LOOK_AHEAD_PACE = 2  # The next window is built by the time that half of this one is used.


@dataclasses.dataclass(slots=True)
class Row:
    """Where a row of the stream lies."""

    source: "Source"
    split: int
    epoch: int
    checksum: int
    index: int

    def pieces(self) -> list[np.ndarray]:
        return self.source.blocks.read_row(self.split, self.epoch, self.checksum, self.index)

    def documents(self) -> list[tuple[str, int]]:
        return self.source.blocks.trace_row(self.split, self.epoch, self.checksum, self.index)


class Source:
    def __init__(self, settings: SourceConfig, blocks: SourceBlocks, ledger: Ledger, config: DataConfig) -> None:
        self.settings, self.blocks = settings, blocks
        self._ledger, self._config = ledger, config
        self.epoch_rows: int | None = None  # Known once the first epoch has been surveyed to its end.
        self._survey: Survey | None = None
        self._look_ahead_from: int | None = None
        self._later_windows: list[Window] = []
        self._split_table: np.ndarray | None = None
        self._window: Window | None = None
        self._window_splits: list[int] = []

    @property
    def limit(self) -> int | None:
        """The number of rows, if the source ends and is known to."""
        return self.epoch_rows * self._config.num_epoch if self.epoch_rows and self._config.num_epoch else None

    def reach(self, rows: int) -> None:
        """Surveys the first `rows` rows, or all if there are fewer."""
        if rows > 0 and self.epoch_rows is None:
            self._first_epoch_window(rows - 1)

    def tally(self, rows: int) -> Counter[str]:
        """What was met in the windows that hold the first `rows` rows."""
        self.reach(rows)
        if not rows:
            return Counter()
        window = self._first_epoch_window(rows - 1)
        following = self._ledger.last_starting_by(rows)
        return following.tally if following and following.end_row <= rows else window.tally  # The last may be empty.

    def locate(self, start: int, stop: int) -> list[Row]:
        self.reach(stop)
        located: list[Row] = []
        while start < stop:
            epoch, row = divmod(start, self.epoch_rows) if self.epoch_rows else (0, start)
            window = self._enter(self._later_window(epoch, row) if epoch else self._first_epoch_window(row))
            count = min(stop - start, window.end_row - row)
            blocks, rows = window.locate(row, row + count, self._config)
            located += [
                Row(self, self._window_splits[block], epoch, window.checksums[block], index)
                for block, index in zip(blocks.tolist(), rows.tolist(), strict=True)
            ]
            start += count
        return located

    def look_ahead(self, rows_used: int) -> None:
        """Builds the next window in step with the use of this one, so that a resume reads little at first."""
        if self.epoch_rows is not None or not rows_used:
            return
        window = self._first_epoch_window(rows_used - 1)
        if self._look_ahead_from is None:
            self._look_ahead_from = rows_used
        used = rows_used - max(self._look_ahead_from, window.first_row)
        if self._ledger.last_starting_by(window.end_row) is window:
            share = _LOOK_AHEAD_PACE * used / (window.end_row - window.first_row)
            self._survey_after(window).advance(min(1.0, share))

    def _first_epoch_window(self, row: int) -> Window:
        """The window that holds the row, or the last one."""
        window = self._ledger.last_starting_by(row)
        while window is None or (row >= window.end_row and window.end_slot < len(self.blocks.splits)):
            self.blocks.keep_only([*self._window_splits, *self._survey_after(window).splits])
            window = self._survey_after(window).finish()
            self._ledger.add(window)
        if window.end_slot == len(self.blocks.splits):
            if not window.end_row:
                raise DataError(
                    f"{self.settings.files} has nothing to train on: {window.tally['empty_records']} records are "
                    f"empty, {window.tally['bad_records']} are bad, and there are no others.\n"
                    "Check the files and the column, or leave this source out."
                )
            self.epoch_rows = window.end_row
        return window

    def _survey_after(self, window: Window | None) -> Survey:
        if self._survey is None or self._survey.index != (window.index + 1 if window else 0):
            self._survey = Survey(window, self.blocks, self._config)
        return self._survey

    def _later_window(self, epoch: int, row: int) -> Window:
        if not self._later_windows or self._later_windows[0].epoch != epoch:
            rows, checksums = self._rows_and_checksums_by_split()
            self._later_windows = cut_epoch(epoch, rows, checksums, self._config)
        return self._later_windows[bisect.bisect_right(self._later_windows, row, key=lambda w: w.first_row) - 1]

    def _rows_and_checksums_by_split(self) -> np.ndarray:
        if self._split_table is None:
            table = np.zeros((2, len(self.blocks.splits)), np.int64)
            slot = row = 0
            while slot < len(self.blocks.splits):
                window = self._first_epoch_window(row)
                table[:, self._splits_of(window)] = window.block_rows, window.checksums
                slot, row = window.end_slot, window.end_row
            self._split_table = table
        return self._split_table

    def _enter(self, window: Window) -> Window:
        if window is not self._window:
            self._window, self._window_splits = window, self._splits_of(window)
            self.blocks.keep_only([*self._window_splits, *(self._survey.splits if self._survey else ())])
        return window

    def _splits_of(self, window: Window) -> list[int]:
        split_count = len(self.blocks.splits)
        return splits_in_slots(window.first_slot, window.end_slot, split_count, window.epoch, self._config).tolist()
