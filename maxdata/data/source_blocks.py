"""A source's blocks by split number, packed into rows."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from maxdata.config import DataConfig
from maxdata.data.blocks import Block, DamagedBlock
from maxdata.data.cache import BlockCache
from maxdata.data.formats import FORMATS
from maxdata.data.packing import Plan, plan_rows
from maxdata.data.shuffle import derive_key, permutation
from maxdata.data.splits import Split, Splits, name_files
from maxdata.errors import DataError


@dataclasses.dataclass
class _InUse:
    split: Split
    path: Path
    plan: Plan | None = None
    plan_epoch: int = -1


class SourceBlocks:
    """Remembers the cache path and packing plan of each block in use."""

    def __init__(self, splits: Splits, cache: BlockCache, config: DataConfig) -> None:
        self.splits = splits
        self._cache = cache
        self._config = config
        self._in_use: dict[int, _InUse] = {}

    def request(self, split: int, slot: int | None = None) -> None:
        """Starts building. With a slot, only if that is this process's turn."""
        if slot is None or self._cache.is_my_turn(slot):
            entry = self._entry(split)
            self._cache.request(entry.path, entry.split)

    def is_built(self, split: int) -> bool:
        return self._entry(split).path.exists()

    def wait_for_turn(self, split: int, slot: int) -> bool:
        return self._cache.wait_for_turn(self._entry(split).path, slot)

    def packed(self, split: int, epoch: int, checksum: int | None = None) -> tuple[Block, Plan]:
        """`checksum` is what the ledger says that the block held when it was first used."""
        entry = self._entry(split)
        block = self._cache.get(entry.path, entry.split)
        if checksum is not None and block.checksum != checksum:
            raise DataError(
                f"The contents of {name_files(entry.split)} no longer give the tokens that this run has used.\n"
                "Put the old file back, or start a new run_name with load_parameters_path to keep the weights."
            )
        if entry.plan is None or entry.plan_epoch != epoch:
            count = len(block.document_tokens)
            key = derive_key(self._config.data_shuffle_seed, "documents", epoch, split)
            order = permutation(count, key) if self._config.enable_data_shuffling else np.arange(count)
            entry.plan, entry.plan_epoch = plan_rows(block.document_tokens, order, self._config), epoch
        return block, entry.plan

    def read_row(self, split: int, epoch: int, checksum: int, row: int) -> list[np.ndarray]:
        """The tokens of each piece: one more than it has pairs."""

        def read() -> list[np.ndarray]:
            block, plan = self.packed(split, epoch, checksum)
            return [block.read(document, offset, pairs + 1) for document, offset, pairs in plan.row(row)]

        try:
            return read()
        except DamagedBlock:
            self._cache.rebuild(self._entry(split).path, self._entry(split).split)
            return read()

    def trace_row(self, split: int, epoch: int, checksum: int, row: int) -> list[tuple[str, int]]:
        """The file name and record number of each piece."""
        block, plan = self.packed(split, epoch, checksum)
        traces = []
        for document, _, _ in plan.row(row):
            file, part = self._entry(split).split[block.document_files[document]]
            traces.append(
                (file.name, FORMATS[file.format].records_before(part) + int(block.document_records[document]))
            )
        return traces

    def describe_fault(self, split: int) -> str:
        fault = self.packed(split, 0)[0].first_fault
        assert fault is not None
        file, part = self.splits[split][fault.file]
        format = FORMATS[file.format]
        place = format.describe_record(part, format.records_before(part) + fault.record)
        return f"{part.path}, {place}: {fault.reason}."

    def keep_only(self, splits: Iterable[int]) -> None:
        for split in self._in_use.keys() - set(splits):
            self._cache.release(self._in_use.pop(split).path)

    def _entry(self, split: int) -> _InUse:
        if split not in self._in_use:
            parts = self.splits[split]
            self._in_use[split] = _InUse(parts, self._cache.path(parts))
        return self._in_use[split]
