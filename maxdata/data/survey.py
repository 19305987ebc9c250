"""Finds where a window of the first epoch ends, which takes its blocks' row counts and so their tokens."""

from collections import Counter

from maxdata.config import DataConfig
from maxdata.data.packing import kept_pairs
from maxdata.data.source_blocks import SourceBlocks
from maxdata.data.windows import Window, end_slot, splits_in_slots, target_rows
from maxdata.errors import DataError

_GUESSED_BYTES_PER_TOKEN = 4


class Survey:
    """The window after `previous`, taken in block by block."""

    def __init__(self, previous: Window | None, blocks: SourceBlocks, config: DataConfig) -> None:
        self._blocks, self._config = blocks, config
        self.index = previous.index + 1 if previous else 0
        self._first_slot = previous.end_slot if previous else 0
        self._first_row = previous.end_row if previous else 0
        self._target_rows = target_rows(0, self.index, config)
        self._end_slot: int | None = None
        self.splits: list[int] = []  # Of the slots requested so far.
        self._block_rows: list[int] = []
        self._rows = 0
        self._checksums: list[int] = []
        self._tally = Counter(previous.tally if previous else {})
        self._first_faulty_split: int | None = None

    def advance(self, share: float) -> None:
        """Has about this share of the window built, and takes in what is ready, without waiting."""
        self._request(share)
        while self._is_open() and len(self._block_rows) < len(self.splits):
            if not self._blocks.is_built(self.splits[len(self._block_rows)]):
                return
            self._take_block()

    def finish(self) -> Window:
        """Bad records are reported only here, so that every host stops at the same step."""
        self._check_bad_records()
        while self._is_open():
            self._request(1.0)
            taken = len(self._block_rows)
            if not self._blocks.wait_for_turn(self.splits[taken], self._first_slot + taken):
                for slot, split in enumerate(self.splits[taken:], self._first_slot + taken):
                    self._blocks.request(split, slot)
            self._take_block()
            self._check_bad_records()
        return Window(0, self.index, self._first_slot, self._first_row, self._block_rows, self._checksums, self._tally)

    def _is_open(self) -> bool:
        """Whether blocks are missing, and no fault has been met that ends the run."""
        is_full = self._first_slot + len(self._block_rows) == self._end_slot
        return not is_full and not self._has_too_many_bad_records()

    def _request(self, share: float) -> None:
        split_count = len(self._blocks.splits)
        start = self._first_slot + len(self.splits)
        stop = min(self._first_slot + int(share * self._expected_blocks()), split_count)
        if start < stop:
            for slot, split in enumerate(splits_in_slots(start, stop, split_count, 0, self._config).tolist(), start):
                self.splits.append(split)
                self._blocks.request(split, slot)

    def _expected_blocks(self) -> int:
        if self._end_slot is not None:
            return self._end_slot - self._first_slot
        taken = len(self._block_rows)
        guess = self._config.data_split_bytes / _GUESSED_BYTES_PER_TOKEN / self._config.max_target_length
        rows_per_block = (self._first_row + self._rows + guess) / (self._first_slot + taken + 1)
        return taken + int((self._target_rows - self._rows) / rows_per_block) + 1

    def _take_block(self) -> None:
        split = self.splits[len(self._block_rows)]
        block, plan = self._blocks.packed(split, epoch=0)
        self._block_rows.append(plan.rows)
        self._rows += plan.rows
        self._checksums.append(block.checksum)
        self._tally += block.tally
        all_pairs = block.tally["tokens"] - block.tally["documents"]
        self._tally["truncated_tokens"] += all_pairs - int(kept_pairs(block.document_tokens, self._config).sum())
        if block.first_fault and self._first_faulty_split is None:
            self._first_faulty_split = split
        slot, split_count = self._first_slot + len(self._block_rows), len(self._blocks.splits)
        if self._end_slot is None and (self._rows >= self._target_rows or slot == split_count):
            self._end_slot = end_slot(self._first_slot, slot, split_count)

    def _has_too_many_bad_records(self) -> bool:
        if self._first_faulty_split is None:
            return False
        bad = self._tally["bad_records"]
        records = bad + self._tally["documents"] + self._tally["empty_records"]
        first_few = min(max(records // 2, 10), 100)  # Among few records, a small share means little.
        allowed = max(first_few, self._config.max_bad_record_fraction * records)
        return self._config.on_bad_record == "error" or bad > allowed

    def _check_bad_records(self) -> None:
        if self._first_faulty_split is None or not self._has_too_many_bad_records():
            return
        fault = self._blocks.describe_fault(self._first_faulty_split)
        if self._config.on_bad_record == "error":
            raise DataError(f"{fault}\nTo skip and count such records instead, set on_bad_record=skip.")
        raise DataError(
            f"{self._tally['bad_records']} records are bad, and {self._tally['documents']} good: more than "
            f"max_bad_record_fraction={self._config.max_bad_record_fraction} allows. One of them:\n{fault}"
        )
