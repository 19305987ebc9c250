"""Saves and restores with Orbax. Checkpoint N holds the state after step N, as in MaxText."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import orbax.checkpoint as ocp

from maxdata.config import CheckpointConfig
from maxdata.errors import DataError
from maxdata.log import logger
from maxdata.model.decoder import Weights
from maxdata.storage import Location
from maxdata.training.optimizer import TrainState
from maxdata.training.run_folder import Progress


class Checkpoints:
    def __init__(self, directory: Location, config: CheckpointConfig) -> None:
        self._directory = directory
        # A failed save's traceback is logged for each array and at every level. It is told once, below.
        for name in ("absl", "asyncio"):
            logging.getLogger(name).addFilter(lambda record: not record.exc_info)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=config.max_num_checkpoints_to_keep,
            enable_async_checkpointing=config.async_checkpointing,
            cleanup_tmp_directories=True,  # What a killed job left half written.
        )
        with self._telling_failures():
            self._manager = ocp.CheckpointManager(str(directory), options=options)

    def save(self, state: TrainState, progress: Progress) -> None:
        """Returns once the arrays are off the devices."""
        step = progress.steps_done - 1
        items = ocp.args.Composite(
            items=ocp.args.PyTreeSave(vars(state)), progress=ocp.args.JsonSave(progress.to_document())
        )
        with self._telling_failures():
            self._manager.save(step, args=items, force=True)
        logger.info(f"Saving checkpoint {self._directory / str(step)}")

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        with self._telling_failures():
            self._manager.check_for_errors()

    def close(self) -> None:
        """Waits for the save in flight."""
        with self._telling_failures():
            self._manager.close()

    @contextlib.contextmanager
    def _telling_failures(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore's failures are ValueErrors.
            raise DataError(
                f"Cannot write a checkpoint in {self._directory}: {str(error).split(' [source locations')[0][:400]}\n"
                "Make room there, then run again to resume from the last complete one."
            ) from None


def restore_state(checkpoint: Location, abstract: TrainState) -> TrainState:
    return TrainState(**_restore(checkpoint, vars(abstract)))


def restore_weights(checkpoint: Location, abstract: Weights) -> Weights:
    return dict(_restore(checkpoint, {"params": abstract})["params"])


def _restore(checkpoint: Location, abstract: dict[str, Any]) -> Any:
    """Each host reads the shards that it needs, in the types and shardings of `abstract`."""
    restore_args = ocp.checkpoint_utils.construct_restore_args(abstract)
    try:
        with ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as checkpointer:
            arguments = ocp.args.PyTreeRestore(abstract, restore_args, partial_restore=True)
            return checkpointer.restore(str(checkpoint / "items"), args=arguments)
    except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception.
        raise DataError(
            f"Cannot restore the checkpoint {checkpoint}: {str(error)[:400]}\n"
            "If it is damaged, move it out of its folder to resume from the one before."
        ) from None
