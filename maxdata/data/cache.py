"""The block cache, which all hosts and runs share without locks: two builders write the same bytes."""

import collections
import contextlib
import dataclasses
import hashlib
import json
import resource
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from maxdata.data import blocks
from maxdata.data.blocks import Block, DamagedBlock
from maxdata.data.recipe import Recipe
from maxdata.data.splits import Split
from maxdata.errors import DataError
from maxdata.storage import publish

_LEAST_PATIENCE_SECONDS = 3.0
_POLL_SECONDS = 0.02
_REBUILD_ATTEMPTS = 10


@dataclasses.dataclass(frozen=True)
class Turns:
    """Builder `rank` of `count` takes every count-th block. Without a rank, a process builds only if it must."""

    rank: int | None = 0
    count: int = 1


class BlockCache:
    """One thread calls this; a pool of `threads` builds for it."""

    def __init__(self, directory: str, recipe: Recipe, turns: Turns, threads: int) -> None:
        self._directory = Path(directory, "blocks")
        self._recipe = recipe
        self._turns = turns
        self._pool = ThreadPoolExecutor(threads, "block-builder")
        self._builds: dict[Path, Future[bool]] = {}
        self._open: collections.OrderedDict[Path, Block] = collections.OrderedDict()
        self._open_limit = _raise_open_file_limit() // 4  # Each map holds a descriptor.
        self._closed = threading.Event()
        self._slowest_build_seconds = 0.0
        self._alone = False  # The others' blocks do not arrive: perhaps this disk is not shared.

    def path(self, split: Split) -> Path:
        parts = [(part.path, part.index, part.count, file.size, file.stamp, file.format) for file, part in split]
        identity = [blocks.VERSION, self._recipe.role, self._recipe.identity(), parts]
        key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        return self._directory / key[:2] / key[2:34]

    def is_my_turn(self, slot: int) -> bool:
        return self._alone or slot % self._turns.count == self._turns.rank

    def request(self, path: Path, split: Split) -> None:
        """Has the block built in the background, unless it is there by then."""
        if path not in self._builds and path not in self._open and not path.exists():
            self._builds[path] = self._pool.submit(self._build_if_missing, path, split)

    def wait_for_turn(self, path: Path, slot: int) -> bool:
        """Waits for the builder whose turn it is. False if that took too long: all turns are then ours."""
        if slot % self._turns.count == self._turns.rank:
            return True
        if path in self._builds:
            self._alone = self._builds[path].result()  # Finding it built shows that the others are back.
            return True
        deadline = time.monotonic() + _LEAST_PATIENCE_SECONDS + 3 * self._slowest_build_seconds
        while not path.exists():
            if self._alone or time.monotonic() > deadline or self._closed.wait(_POLL_SECONDS):
                self._alone = True
                return False
        self._alone = False
        return True

    def get(self, path: Path, split: Split) -> Block:
        if path not in self._open:
            if path in self._builds:
                self._builds.pop(path).result()
            try:
                self._open[path] = Block(path)
            except (FileNotFoundError, DamagedBlock):
                return self.rebuild(path, split)
            except OSError as error:
                raise DataError(f"Cannot read {path}: {error.strerror}. Check data_cache_dir.") from None
            if len(self._open) > self._open_limit:
                self._open.popitem(last=False)
        self._open.move_to_end(path)
        return self._open[path]

    def rebuild(self, path: Path, split: Split) -> Block:
        self._open.pop(path, None)
        for _ in range(_REBUILD_ATTEMPTS):  # Someone may be deleting the cache right now.
            self._pool.submit(self._build, path, split, overwrite=True).result()
            with contextlib.suppress(FileNotFoundError, DamagedBlock):
                return self._open.setdefault(path, Block(path))
        raise DataError(f"{path} cannot be read back after it was written. Choose another data_cache_dir.")

    def release(self, path: Path) -> None:
        self._open.pop(path, None)

    def close(self) -> None:
        """May be called from another thread, to end a wait."""
        self._closed.set()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _build_if_missing(self, path: Path, split: Split) -> bool:
        missing = not path.exists()
        if missing:
            # On NFS, replacing another builder's copy would pull it from under those who have mapped it.
            self._build(path, split, overwrite=False)
        return missing

    def _build(self, path: Path, split: Split, overwrite: bool) -> None:
        started = time.monotonic()
        # Not durable: checksums catch what a power cut leaves.
        publish(path, self._recipe.build(split), durable=False, overwrite=overwrite)
        self._slowest_build_seconds = max(self._slowest_build_seconds, time.monotonic() - started)


def _raise_open_file_limit() -> int:
    """A full window maps some thousands of blocks, more than the usual soft limit of 1,024 allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(2**16, hard)
    if 0 < soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):
            return soft
    return wanted
