"""Saves with Orbax. Checkpoint N holds the state after step N, as in MaxText."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler import BasePyTreeCheckpointHandler
from orbax.checkpoint._src.serialization.types import ZstdCompression  # Orbax has no public way to choose a codec.

from maxdata.config import CheckpointConfig
from maxdata.distributed import cluster
from maxdata.log import logger
from maxdata.run.checkpoints.damage import checksum_of
from maxdata.run.checkpoints.failures import told
from maxdata.run.progress import Progress
from maxdata.storage import Location


class _CheckedZstd(ZstdCompression):  # type: ignore[misc]
    """By default nothing covers an array's bytes, and a flipped one is restored as a wrong weight."""

    def zarr3_codec(self) -> dict[str, Any]:
        return {"name": "zstd", "configuration": {"level": 1, "checksum": True}}


class Checkpoints:
    def __init__(self, directory: Location, config: CheckpointConfig, confirm_lock: Callable[[], None]) -> None:
        self._directory, self._confirm_lock = directory, confirm_lock
        self._failure: BaseException | None = None
        self._is_over = threading.Event()  # The latest save, whether it went well or not.
        self._is_over.set()
        for name in ("absl", "asyncio", "gcsfs"):
            logging.getLogger(name).addFilter(self._catch_failure)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=config.max_num_checkpoints_to_keep,
            enable_async_checkpointing=config.async_checkpointing,
            cleanup_tmp_directories=True,  # What a killed job left half written.
            async_options=ocp.AsyncOptions(timeout_secs=int(cluster.meeting_seconds)),  # The watchdog has the say.
        )
        arrays = BasePyTreeCheckpointHandler(use_zarr3=True, compression_spec=_CheckedZstd())
        handlers = {
            "items": ocp.PyTreeCheckpointHandler(use_zarr3=True, handler_impl=arrays),
            "progress": ocp.JsonCheckpointHandler(),
        }
        with self._telling_failures():
            self._manager = ocp.CheckpointManager(str(directory), options=options, item_handlers=handlers)

    def save(self, arrays: dict[str, Any], progress: Progress) -> None:
        """Returns once the arrays are off the devices."""
        step, document = progress.steps_done - 1, progress.to_document()
        items = ocp.args.Composite(items=ocp.args.PyTreeSave(arrays), progress=ocp.args.JsonSave(document))
        self._wait()
        self._confirm_lock()
        with self._telling_failures():
            self._manager.save(step, args=items, force=True, custom_metadata=checksum_of(document))
        logger.info(f"Saving checkpoint {self._directory / str(step)}")
        self._is_over.clear()
        threading.Thread(target=self._await_save, name="save-watch", daemon=True).start()

    def check(self) -> None:
        """Raises if a save has failed."""
        if isinstance(self._failure, RuntimeError):  # JAX's, and not the store's.
            raise self._failure
        if self._failure:
            remedy = "Make room there" if isinstance(self._directory, Path) else "Check every host's access to it"
            raise told(
                self._failure,
                f"Cannot write a checkpoint in {self._directory}",
                f"{remedy}, then run again to resume from the last complete one.",
            ) from None

    def close(self) -> None:
        """Waits for the save in flight."""
        self._wait()
        with self._telling_failures():
            self._manager.close()

    def _wait(self) -> None:
        if not self._failure:
            self._is_over.wait()
        self.check()

    def _await_save(self) -> None:
        try:
            self._manager.wait_until_finished()
        except Exception as error:
            self._failure = self._failure or error
        self._is_over.set()

    def _catch_failure(self, record: logging.LogRecord) -> bool:
        """Orbax logs a failure at once. If only this host had it, it is raised when the others have timed out."""
        if record.exc_info and record.threadName == "async_save":
            self._failure = self._failure or record.exc_info[1]
            self._is_over.set()
        return not record.exc_info  # The traceback comes for each array and at every level. It is told once.

    @contextlib.contextmanager
    def _telling_failures(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore, gcsfs and its HTTP library each have errors of their own.
            self._failure = self._failure or error
            self.check()
