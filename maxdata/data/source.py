"""The rows of one source, epoch after epoch."""

import bisect
import dataclasses
from collections import Counter

import numpy as np

from maxdata.config import DataConfig, SourceConfig
from maxdata.data.blocks import Block, Piece
from maxdata.data.faults import damaged_files
from maxdata.data.lanes import splits_in_slots
from maxdata.data.source_blocks import SourceBlocks
from maxdata.data.survey import Survey
from maxdata.data.windows import Ledger, Window, cut_epoch
from maxdata.errors import DataError

_LOOK_AHEAD_PACE = 2  # The next window is built by the time that half of this one is used.


@dataclasses.dataclass(slots=True)
class Row:
    """Where a row of the stream lies."""

    source: "Source"
    block: int
    epoch: int
    checksum: int
    index: int

    def pieces(self) -> list[np.ndarray]:
        return self.source.blocks.read_row(self.block, self.epoch, self.checksum, self.index)

    def wanted(self) -> list[tuple[Block, Piece]]:
        block, plan = self.source.blocks.packed(self.block, self.epoch, self.checksum)
        return [(block, piece) for piece in plan.row(self.index)]

    def documents(self) -> list[tuple[str, int]]:
        return self.source.blocks.trace_row(self.block, self.epoch, self.checksum, self.index)


class Source:
    def __init__(self, settings: SourceConfig, blocks: SourceBlocks, ledger: Ledger, config: DataConfig) -> None:
        self.settings, self.blocks = settings, blocks
        self._ledger, self._config = ledger, config
        self.epoch_rows: int | None = None  # Known once the first epoch has been surveyed to its end.
        self._survey: Survey | None = None
        self._look_ahead_from: int | None = None
        self._later_windows: list[Window] = []
        self._block_table: np.ndarray | None = None
        self._window: Window | None = None
        self._window_blocks: list[int] = []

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

    def estimate_epochs(self, rows: int) -> float | None:
        """From the share of the splits read so far. How long a stream goes on cannot be told."""
        window, splits = self._first_epoch_window(rows - 1), self.blocks.splits
        finished = window.end_slot if window.opened is None else window.opened - len(window.waiting or ())
        return rows / window.end_row * finished / len(splits) if finished > len(window.waiting or ()) else None

    def restore(self, blocks: set[int]) -> None:
        self.blocks.restore(blocks, self._window_blocks)

    def locate(self, start: int, stop: int) -> list[Row]:
        self.reach(stop)
        located: list[Row] = []
        while start < stop:
            epoch, row = divmod(start, self.epoch_rows) if self.epoch_rows else (0, start)
            window = self._enter(self._later_window(epoch, row) if epoch else self._first_epoch_window(row))
            count = min(stop - start, window.end_row - row)
            blocks, rows = window.locate(row, row + count, self._config)
            located += [
                Row(self, self._window_blocks[block], epoch, window.checksums[block], index)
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
        while window is None or (row >= window.end_row and not window.ends_epoch(len(self.blocks.splits))):
            self.blocks.keep_only([*self._window_blocks, *self._survey_after(window).blocks])
            window = self._survey_after(window).finish()
            self._ledger.add(window)
        if window.ends_epoch(len(self.blocks.splits)):
            if not window.end_row:
                raise DataError(self._explain_emptiness(window.tally))
            self.epoch_rows = window.end_row
        return window

    def _explain_emptiness(self, tally: Counter[str]) -> str:
        if tally["other_side"]:
            return (
                f"held_out_fraction={self.settings.held_out_fraction} puts all {tally['other_side']} documents of "
                f"{self.settings.files} on one side, and leaves the other none. Choose another share."
            )
        dropped = f"{tally['dropped_records']} are dropped by the transform, " if tally["dropped_records"] else ""
        damaged = "".join(f" {name} is damaged." for name in damaged_files(tally)[:3])
        return (
            f"{self.settings.files} has nothing to train on: {tally['empty_records']} records are empty, {dropped}"
            f"{tally['bad_records']} are bad, and there are no others.{damaged}\n"
            "Check the files and the column, or leave this source out."
        )

    def _survey_after(self, window: Window | None) -> Survey:
        if self._survey is None or self._survey.index != (window.index + 1 if window else 0):
            self._survey = Survey(window, self.blocks, self._config)
        return self._survey

    def _later_window(self, epoch: int, row: int) -> Window:
        if not self._later_windows or self._later_windows[0].epoch != epoch:
            _, rows, checksums = self._all_blocks()
            self._later_windows = cut_epoch(epoch, rows, checksums, self._config)
        return self._later_windows[bisect.bisect_right(self._later_windows, row, key=lambda w: w.first_row) - 1]

    def _all_blocks(self) -> np.ndarray:
        """Their numbers, rows and checksums, in the order of the files."""
        if self._block_table is None:
            windows, count = [self._first_epoch_window(0)], len(self.blocks.splits)
            while not windows[-1].ends_epoch(count):
                windows.append(self._first_epoch_window(windows[-1].end_row))
            table = np.hstack([[self._blocks_of(window), window.block_rows, window.checksums] for window in windows])
            self._block_table = table[:, np.lexsort(np.divmod(table[0], count))]
        return self._block_table

    def _enter(self, window: Window) -> Window:
        if window is not self._window:
            self._window, self._window_blocks = window, self._blocks_of(window)
            self.blocks.keep_only([*self._window_blocks, *(self._survey.blocks if self._survey else ())])
        return window

    def _blocks_of(self, window: Window) -> list[int]:
        if window.epoch:
            numbers = self._all_blocks()[0]
            slots = splits_in_slots(window.first_slot, window.end_slot, len(numbers), window.epoch, self._config)
            return list(numbers[slots].tolist())
        count = len(self.blocks.splits)
        return window.blocks or splits_in_slots(window.first_slot, window.end_slot, count, 0, self._config).tolist()
