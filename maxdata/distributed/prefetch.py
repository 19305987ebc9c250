"""A host's iterator that works one batch ahead, yet reports its state as of the last batch taken."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import grain

from maxdata.data.dataset import BatchIterator


@dataclasses.dataclass(frozen=True)
class Fetched:
    host_batch: Any
    global_batch: Any
    state: dict[str, Any]


class _Counting:
    """Gives a plain iterable a state: the number of batches taken, which a restore skips."""

    def __init__(self, start: Callable[[], Iterator[Any]], iterator: Iterator[Any]) -> None:
        self._start, self._iterator, self._taken = start, iterator, 0

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._taken += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        return {"batches": self._taken}

    def set_state(self, state: dict[str, Any]) -> None:
        fresh = self._start()
        if fresh is self._iterator and state["batches"] < self._taken:
            raise ValueError("A generator cannot be rewound. Pass an iterable that can start again, or a new one.")
        skip = state["batches"] - (self._taken if fresh is self._iterator else 0)
        self._iterator, self._taken = fresh, state["batches"]
        next(itertools.islice(fresh, skip, skip), None)


class LocalIterator(grain.DatasetIterator):  # type: ignore[misc]
    """Yields this host's NumPy batches. `to_global` puts each on the devices in the background."""

    def __init__(self, dataloader: Iterable[Any], to_global: Callable[[Any], Any]) -> None:
        super().__init__()
        start = getattr(dataloader, "as_numpy_iterator", None) or dataloader.__iter__
        iterator = start()
        self.can_restart = iterator is not dataloader
        self._iterator: Any = iterator if hasattr(iterator, "get_state") else _Counting(start, iterator)
        self._to_global = to_global
        self._state = self._iterator.get_state()
        self._thread = ThreadPoolExecutor(1, "batch-prefetch")
        self._upcoming: Future[Fetched | None] | None = None

    def __next__(self) -> Any:
        fetched = self.fetch()
        if fetched is None:
            raise StopIteration
        return fetched.host_batch

    def fetch(self) -> Fetched | None:
        """The next batch in both forms, or None at the end."""
        self._assert_not_closed()
        self.start_prefetch()
        upcoming, self._upcoming = self._upcoming, None
        assert upcoming is not None
        fetched = upcoming.result()
        if fetched:
            self._state = fetched.state
            self.start_prefetch()
        return fetched

    def start_prefetch(self) -> None:
        self._upcoming = self._upcoming or self._thread.submit(_fetch, self._iterator, self._to_global)

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        wait([self._upcoming] if self._upcoming else [])
        self._upcoming = None
        self._iterator.set_state(state)
        self._state = self._iterator.get_state()

    def close(self) -> None:
        if self.can_restart and isinstance(self._iterator, BatchIterator):
            self._iterator.interrupt()
        self._thread.shutdown(cancel_futures=True)
        if self.can_restart and isinstance(self._iterator, grain.DatasetIterator):  # Otherwise it is the caller's.
            self._iterator.close()
        super().close()


def _fetch(iterator: Any, to_global: Callable[[Any], Any]) -> Fetched | None:
    """Not a method: the thread must not keep its owner alive, because dropping the owner joins the thread."""
    try:
        batch = next(iterator)
    except StopIteration:
        return None
    return Fetched(batch, to_global(batch), iterator.get_state())
