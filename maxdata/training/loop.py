"""The training loop."""

import dataclasses
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from maxdata.config import CheckpointConfig
from maxdata.distributed import cluster
from maxdata.distributed.iterator import MultiHostDataLoadIterator
from maxdata.errors import DataError, Preempted
from maxdata.log import logger
from maxdata.training.evaluation import Evaluator
from maxdata.training.metrics import Recorder
from maxdata.training.optimizer import TrainState
from maxdata.training.run_folder import Progress

if TYPE_CHECKING:
    from maxdata.training.checkpoints import Checkpoints

_SAME_FAULT_SECONDS = 30  # Hosts that meet a fault in the same bytes do so within this of each other.


@dataclasses.dataclass
class Loop:
    state: TrainState
    progress: Progress
    batches: MultiHostDataLoadIterator
    train_step: Callable[..., tuple[TrainState, Any]]
    recorder: Recorder
    evaluator: Evaluator | None
    checkpoints: "Checkpoints | None"
    checkpoint_config: CheckpointConfig
    is_preempted: Callable[[int], bool]
    has_unsaved_steps: bool = False

    def run(self, steps: int) -> None:
        for step in range(self.progress.steps_done, steps):
            self.recorder.start_step()
            asked = time.perf_counter()
            batch = self._next_batch(step)
            data_wait_seconds = time.perf_counter() - asked
            if batch is None:
                self.recorder.drain()
                logger.warning(f"The data ended after {step} of {steps} steps.")
                break
            self.state, metrics = self.train_step(self.state, batch)
            self._count_step()
            self.recorder.submit(step, metrics, data_wait_seconds)
            if self._evaluate_if_due(step):
                break
            if self._is_save_due(step):
                self._save()
            if self.is_preempted(step):
                self._save()
                raise Preempted(f"Stopped on request after step {step}.")
        self.recorder.drain()
        if self.checkpoint_config.save_checkpoint_on_completion:
            self._save()

    def _next_batch(self, step: int) -> Any:
        try:
            return next(self.batches, None)
        except DataError as error:
            # Saving takes all hosts. After a fault that only this one met, the others are inside the next step.
            try:
                cluster.exchange(f"the fault at step {step}", timeout_seconds=_SAME_FAULT_SECONDS)
            except cluster.HostsOutOfStep:
                raise error from None
            self._save()
            raise

    def _count_step(self) -> None:
        position = self.batches.local_iterator.get_state()
        self.progress = dataclasses.replace(
            self.progress, steps_done=self.progress.steps_done + 1, data_position=position
        )
        self.has_unsaved_steps = True

    def _evaluate_if_due(self, step: int) -> bool:
        """True if the target loss is reached."""
        if not self.evaluator or not self.evaluator.is_due(step):
            return False
        self.recorder.drain()
        metrics = self.evaluator(self.state.params)
        self.recorder.write(step, metrics)
        return self.evaluator.has_reached_target(metrics)

    def _is_save_due(self, step: int) -> bool:
        config = self.checkpoint_config
        on_period = step % config.checkpoint_period == 0 if step else config.save_checkpoint_on_start
        return on_period and config.enable_checkpointing

    def _save(self) -> None:
        self.recorder.drain()  # Raises if the step was not finite.
        if self.checkpoints and self.has_unsaved_steps:
            self.recorder.flush()
            self.checkpoints.save(self.state, self.progress)
            self.has_unsaved_steps = False
