"""A host's iterator that works one batch ahead, yet reports its state as of the last batch taken."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import grain

from maxdata.data.dataset import BatchIterator, ClosingIterator


@dataclasses.dataclass(frozen=True)
class Fetched:
    host_batch: Any
    global_batch: Any
    state: dict[str, Any]


class _Counting:
    """Gives a plain iterable a state: the number of batches taken, which a restore skips."""

    def __init__(self, iterator: Iterator[Any], restart: Callable[[], Iterator[Any]] | None) -> None:
        self._iterator, self._restart, self._taken = iterator, restart, 0

    def __next__(self) -> Any:
        batch = next(self._iterator)
        self._taken += 1
        return batch

    def get_state(self) -> dict[str, Any]:
        return {"batches": self._taken}

    def set_state(self, state: dict[str, Any]) -> None:
        if state["batches"] < self._taken:
            if self._restart is None:
                raise ValueError("An iterator or generator cannot be rewound. Pass a new one, or an iterable.")
            self._iterator, self._taken = self._restart(), 0
        skip, self._taken = state["batches"] - self._taken, state["batches"]
        next(itertools.islice(self._iterator, skip, skip), None)


class LocalIterator(ClosingIterator):
    """Yields this host's NumPy batches. `to_global` puts each on the devices in the background."""

    def __init__(self, dataloader: Iterable[Any], to_global: Callable[[Any], Any]) -> None:
        super().__init__()
        start = getattr(dataloader, "as_numpy_iterator", None) or dataloader.__iter__
        iterator: Any = start()
        self.can_restart = iterator is not dataloader
        self.has_advanced = False  # Since the start, or since a state was set.
        has_state = hasattr(iterator, "get_state")
        self._iterator: Any = iterator if has_state else _Counting(iterator, start if self.can_restart else None)
        self._to_global = to_global
        self._state = self._iterator.get_state()
        self._thread = ThreadPoolExecutor(1, "batch-prefetch")
        self._upcoming: Future[Fetched | None] | None = None

    def __next__(self) -> Any:
        fetched = self.fetch()
        if fetched is None:
            raise StopIteration
        if isinstance(self._iterator, BatchIterator):  # Its fields may share memory, and the caller may edit them.
            return {field: values.copy() for field, values in fetched.host_batch.items()}
        return fetched.host_batch

    def fetch(self) -> Fetched | None:
        """The next batch in both forms, or None at the end."""
        self._assert_not_closed()
        self.start_prefetch()
        assert self._upcoming is not None
        self._upcoming.exception()  # Waits. After a Ctrl-C here, the batch is still to be had.
        upcoming, self._upcoming = self._upcoming, None
        fetched = upcoming.result()
        self.has_advanced = True
        if fetched:
            self._state = fetched.state
            self.start_prefetch()
        return fetched

    def start_prefetch(self) -> None:
        self._upcoming = self._upcoming or self._thread.submit(_fetch, self._iterator, self._to_global)

    def get_state(self) -> Any:
        return self._state

    def set_state(self, state: Any) -> None:
        if state != self._state:
            wait([self._upcoming] if self._upcoming else [])
            self._iterator.set_state(state)
            self._state, self._upcoming = self._iterator.get_state(), None
        self.has_advanced = False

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
