"""The stream of rows. Row n depends on the corpus and on n, and on nothing else."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from maxdata.data.cache import BlockCache, Turns
from maxdata.data.corpus import Corpus
from maxdata.data.gather import Batch, gather
from maxdata.data.mixture import Mixture
from maxdata.data.source import Row, Source
from maxdata.data.source_blocks import SourceBlocks
from maxdata.data.splits import Splits
from maxdata.data.windows import Ledger
from maxdata.errors import DataError
from maxdata.processes import usable_cores
from maxdata.storage import without_version

POSITION_VERSION = 1
_MAX_BUILDER_THREADS = 16  # Tokenizers spread each block over further threads of their own.


@dataclasses.dataclass(frozen=True)
class Position:
    """How many rows each source has given."""

    source_rows: tuple[int, ...]

    @property
    def row(self) -> int:
        return sum(self.source_rows)

    def to_state(self) -> dict[str, Any]:
        return {"version": POSITION_VERSION, "source_rows": list(self.source_rows)}

    @classmethod
    def from_state(cls, state: Any) -> "Position":
        return cls(tuple(map(int, without_version(state, POSITION_VERSION, "The data position")["source_rows"])))


class Stream:
    def __init__(
        self, corpus: Corpus, turns: Turns | None = None, threads: int | None = None, writes_ledger: bool = True
    ) -> None:
        config = self._config = corpus.config
        threads = min(threads or usable_cores(), _MAX_BUILDER_THREADS)
        self._cache = BlockCache(config.data_cache_dir, corpus.recipe, turns or Turns(), threads)
        self._mixture = Mixture([source.settings.weight for source in corpus.sources])
        self.sources = [
            Source(
                source.settings,
                SourceBlocks(Splits(source.root, source.files, config.data_split_bytes), self._cache, config),
                Ledger(corpus.ledger_of(index), writes_ledger, is_in_cache=corpus.ledger_directory is None),
                config,
            )
            for index, source in enumerate(corpus.sources)
        ]

    def position(self, row: int) -> Position:
        """The position after `row` rows, or at the end if that comes first."""
        while True:  # A source may turn out to end, and the others then give more.
            limits = self._limits()
            counts = self._mixture.counts(row, limits)
            for source, count in zip(self.sources, counts, strict=True):
                source.reach(max(count, 1))  # Even a source of tiny weight shows its faults at the start.
            if self._limits() == limits:
                return Position(tuple(counts))

    def check(self, position: Position) -> None:
        """In a mixture, another num_epoch can change rows that are already past."""
        if self.position(position.row) != position:
            raise DataError(
                f"The saved position ({list(position.source_rows)} rows by source) is not on this stream.\n"
                "Set the sources and num_epoch back to what they were."
            )

    def count_rows(self) -> int:
        """The length of a stream that ends. This tokenizes everything."""
        return self.position(sys.maxsize).row

    def locate(self, start: int, stop: int) -> list[Row]:
        """Rows `start` to `stop`, or as many of them as there are."""
        first, last = self.position(start).source_rows, self.position(stop).source_rows
        if len(self.sources) == 1:
            return self.sources[0].locate(first[0], last[0])
        by_source = [iter(source.locate(*span)) for source, *span in zip(self.sources, first, last, strict=True)]
        return [next(by_source[source]) for source in self._mixture.following(first, stop - start, self._limits())]

    def read(self, rows: Sequence[Row | None], batch_rows: int) -> Batch:
        """None gives a row of padding. Placeholders fill the batch up to `batch_rows`."""
        for source, split in {(row.source, row.split) for row in rows if row}:
            source.blocks.request(split)  # After the loss of a cache, builds all at once.
        return gather([row.pieces() if row else () for row in rows], batch_rows, self._config.max_target_length)

    def look_ahead(self, position: Position) -> None:
        for source, rows in zip(self.sources, position.source_rows, strict=True):
            source.look_ahead(rows)

    def close(self) -> None:
        self._cache.close()

    def _limits(self) -> list[int | None]:
        return [source.limit for source in self.sources]
