"""A source's blocks by number, packed into rows."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from maxdata.config import DataConfig
from maxdata.data.blocks import Block, DamagedBlock, Fault
from maxdata.data.builder import Order
from maxdata.data.cache import BlockCache
from maxdata.data.lanes import Lane
from maxdata.data.packing import Plan, plan_rows
from maxdata.data.recipe import Recipe
from maxdata.data.shuffle import derive_key, permutation
from maxdata.data.splits import Splits, name_files
from maxdata.errors import DataError

_READ_ATTEMPTS = 5


@dataclasses.dataclass
class _InUse:
    order: Order
    plan: Plan | None = None
    plan_epoch: int = -1


class SourceBlocks:
    """Remembers the cache path and packing plan of each block in use."""

    def __init__(self, splits: Splits, recipe: Recipe, cache: BlockCache, config: DataConfig) -> None:
        self.splits, self.recipe = splits, recipe
        self.cache, self._config = cache, config
        self._in_use: dict[int, _InUse] = {}
        self.may_lose_blocks = bool(config.data_cache_max_bytes)  # Of those that the ledger knows.
        self.has_chats = False  # Among the blocks used so far.

    def request(self, lane: Lane) -> None:
        """Starts building, if that is this process's turn. A stream may have ended before that block."""
        if self.cache.is_my_turn(lane.turn):
            self.cache.request(self._order(lane.block))

    def start_opening(self, block: int, asks_again: bool) -> None:
        self.cache.start_opening(self._order(block), asks_again)

    def restore(self, blocks: Iterable[int], window: Sequence[int]) -> None:
        """Builds all at once those that the cache has lost, and on the way the window's others of the same streams."""
        orders = {block: order for block in blocks if not self.cache.is_open(order := self._entry(block).order)}
        for order in orders.values():
            self.cache.start_opening(order, asks_again=True)
        lost = {block for block, order in orders.items() if not self.cache.is_there(order)}
        self.may_lose_blocks |= bool(lost)
        streams = {block % len(self.splits) for block in lost if orders[block].chunk_bytes}
        for block in sorted(
            lost.union(block for block in window if block % len(self.splits) in streams) if lost else ()
        ):
            self.cache.request(self._order(block))

    def is_built(self, block: int, waits_for_store: bool) -> bool:
        order = self._order(block)
        return self.cache.is_there(order, waits=waits_for_store and not self.cache.is_building(order))

    def wait_for_turn(self, lane: Lane) -> bool:
        return self.cache.wait_for_turn(self._order(lane.block), lane.turn)

    def packed(self, number: int, epoch: int, checksum: int | None = None) -> tuple[Block, Plan]:
        """`checksum` is what the ledger says that the block held when it was first used."""
        entry = self._in_use.get(number) or self._entry(number)
        block = self.cache.get(entry.order)
        if checksum is not None and block.checksum != checksum:
            raise DataError(
                f"The contents of {name_files(entry.order.split)} no longer give the tokens that this run has used.\n"
                "Put the old file back, give these files a new name in sources, or use a new run_name."
            )
        if entry.plan is None or entry.plan_epoch != epoch:
            count = len(block.document_tokens)
            key = derive_key(self._config.data_shuffle_seed, "documents", epoch, number)
            order = permutation(count, key) if self._config.enable_data_shuffling else np.arange(count)
            entry.plan = plan_rows(block.document_tokens, order, self._config, block.first_targets)
            entry.plan_epoch = epoch
            self.has_chats |= block.first_targets is not None
        return block, entry.plan

    def read_row(self, number: int, epoch: int, checksum: int, row: int) -> list[np.ndarray]:
        """The tokens of each piece: one more than it has pairs."""
        for _ in range(_READ_ATTEMPTS):
            block, plan = self.packed(number, epoch, checksum)
            try:
                return [block.read(*piece) for piece in plan.row(row)]
            except DamagedBlock:
                self.cache.rebuild(self._order(number))
        raise DataError(f"{self._order(number).path} is damaged again and again. Choose another data_cache_dir.")

    def trace_row(self, number: int, epoch: int, checksum: int, row: int) -> list[tuple[str, int]]:
        """The file name and record number of each piece."""
        block, plan = self.packed(number, epoch, checksum)
        traces = []
        for file_index, record in block.places()[[document for document, _, _ in plan.row(row)]].tolist():
            file, part = self._order(number).split[file_index]
            try:
                traces.append((file.name, self.recipe.formats[file.format].records_before(part) + record))
            except OSError as error:
                raise DataError(f"Cannot read {part.path}: {error.strerror}.") from None
        return traces

    def describe_fault(self, number: int, fault: Fault) -> str:
        return self._order(number).describe_fault(fault)

    def keep_only(self, blocks: Iterable[int]) -> None:
        for number in self._in_use.keys() - set(blocks):
            self.cache.release(self._in_use.pop(number).order)

    def _order(self, number: int) -> Order:
        return self._entry(number).order

    def _entry(self, number: int) -> _InUse:
        if number not in self._in_use:
            chunk, split = divmod(number, len(self.splits))
            earlier = self._in_use.get(number - len(self.splits))  # It saves hashing the names again.
            is_streamed = self.splits.is_streamed(split)
            order = earlier.order if earlier else Order.of(self.recipe, self.splits[split], is_streamed, self._config)
            self._in_use[number] = _InUse(dataclasses.replace(order, chunk=chunk))
        return self._in_use[number]
