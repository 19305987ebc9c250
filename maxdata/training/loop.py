"""The training loop."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from maxdata.config import CheckpointConfig
from maxdata.distributed import cluster
from maxdata.distributed.preemption import Preemption
from maxdata.errors import DataError, Preempted
from maxdata.log import logger
from maxdata.run.progress import Progress
from maxdata.training.evaluation import Evaluator, has_reached_target
from maxdata.training.feed import Feed
from maxdata.training.metrics import Recorder
from maxdata.training.optimizer import TrainState
from maxdata.training.step import Programs

if TYPE_CHECKING:
    from maxdata.run.checkpoints.saving import Checkpoints

_SAME_FAULT_SECONDS = 30  # Hosts that meet a fault in the same bytes do so within this of each other.


@dataclasses.dataclass
class Loop:
    state: TrainState
    progress: Progress
    feed: Feed
    programs: Programs
    recorder: Recorder
    evaluator: Evaluator | None
    checkpoints: "Checkpoints | None"
    checkpoint_config: CheckpointConfig
    preemption: Preemption
    has_unsaved_steps: bool = False

    def run(self, steps: int) -> None:
        first_step = self.progress.steps_done
        for step in range(first_step, steps):
            self.recorder.start_step()
            cluster.waiting_for(f"the data of step {step}", is_setup=step == first_step)
            asked = time.perf_counter()
            with self._saving_on_bad_data():
                batch = self.feed.next_batch(step)
            data_wait_seconds = time.perf_counter() - asked
            if batch is None:
                self.recorder.drain()
                logger.warning(f"The data ended after {step} of {steps} steps.")
                break
            cluster.waiting_for(f"step {step}")
            self.state, metrics = self.feed.train_step(self.programs)(self.state, batch)
            self._count_step()
            self.recorder.submit(step, metrics, data_wait_seconds, self.feed.layout.rows, self.feed.row_sources(step))
            if self._evaluate_if_due(step):
                break
            self._save_if_due(step)
            if self.preemption.is_due():
                self._save()
                raise Preempted(f"Stopped on request after step {step}.")
        self._drain()
        if self.checkpoint_config.save_checkpoint_on_completion:
            self._save()

    @contextlib.contextmanager
    def _saving_on_bad_data(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            # Saving takes all hosts. After a fault that only this one met, the others are inside the next step.
            try:
                cluster.meet(f"the fault at step {self.progress.steps_done}", timeout_seconds=_SAME_FAULT_SECONDS)
            except cluster.HostsOutOfStep:
                self._drain()
                raise error from None
            self._save()
            raise

    def _count_step(self) -> None:
        position = self.feed.state()
        self.progress = dataclasses.replace(
            self.progress, steps_done=self.progress.steps_done + 1, data_position=position
        )
        self.has_unsaved_steps = True
        self.preemption.is_due()  # From here on, a signal finds something to save.

    def _evaluate_if_due(self, step: int) -> bool:
        """True if the target loss is reached."""
        if not self.evaluator or not self.evaluator.is_due(step):
            return False
        self.recorder.drain()
        cluster.waiting_for(f"the evaluation after step {step}")
        with self._saving_on_bad_data(), cluster.before_each_call(self._save_if_preempted):
            metrics = self.evaluator(self.state.parameters)
        self.recorder.write(step, metrics)
        self.progress = dataclasses.replace(self.progress, eval_loss=metrics["eval/avg_loss"])
        return has_reached_target(self.progress.eval_loss, self.evaluator.config)

    def _save_if_preempted(self) -> None:
        """The rest of an evaluation may take longer than the scheduler waits."""
        if self.preemption.is_due():
            self._save()

    def _save_if_due(self, step: int) -> None:
        config = self.checkpoint_config
        if self.checkpoints:
            self.checkpoints.check()
            if step % config.checkpoint_period == 0 if step else config.save_checkpoint_on_start:
                self._save()

    def _drain(self) -> None:
        self.recorder.drain()  # Raises if the step was not finite.
        self.progress = dataclasses.replace(self.progress, trained=self.recorder.trained)

    def _save(self) -> None:
        self._drain()
        if self.checkpoints and self.has_unsaved_steps:
            cluster.waiting_for(f"the save of step {self.progress.steps_done - 1}", is_setup=True)
            self.recorder.flush()
            self.checkpoints.save(self.state.stored(), self.progress)
            self.has_unsaved_steps = False
