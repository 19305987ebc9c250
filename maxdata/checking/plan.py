"""The run that a launch would make of a config: where it starts, its steps, and the rows of each source."""

import dataclasses
import sys
from collections.abc import Sequence

from maxdata.checking.hardware import Devices, check_weights_exist, planned_devices
from maxdata.config import Config
from maxdata.config.batch_size import whole_rows
from maxdata.data.corpus import Corpus
from maxdata.data.history import History
from maxdata.data.mixture import StagedMixture
from maxdata.run.folder import RunFolder
from maxdata.run.origin import Origin, check_branch, default_steps, plan_history
from maxdata.run.store_check import check_checkpoint_place


@dataclasses.dataclass(frozen=True)
class Plan:
    config: Config  # With its vocab_size.
    corpus: Corpus | None  # None for synthetic data.
    revisions: dict[str, str]
    devices: Devices
    history: History
    steps_done: int

    def length(self, epoch_rows: Sequence[int | None]) -> tuple[int | None, list[int]]:
        """The steps, and the rows that each source gives in them. None if it hangs on an epoch of unknown length."""
        epochs, steps = self.corpus and self.config.data.num_epoch, self.config.run.steps
        if steps is None and not epochs:
            steps = default_steps(self.config)
        if not self.corpus:
            return steps, []
        limits = [rows * epochs if rows and epochs else None for rows in epoch_rows]
        in_use = [limit for limit, source in zip(limits, self.corpus.sources, strict=True) if any(source.weights)]
        mixture = StagedMixture(self.history.stages)
        if all(in_use):
            until_the_end = self.history.steps_for(sum(mixture.counts(sys.maxsize, limits)))
            steps = until_the_end if steps is None else min(steps, until_the_end)
        return steps, mixture.counts(self.history.rows_of_step(steps - 1).stop if steps else 0, limits)

    def rows_in(self, steps: int) -> int:
        """Without those that are passed over."""
        skipped = sum(phase.skipped_rows for phase in self.history.phases if phase.step < steps)
        return self.history.rows_of_step(steps - 1).stop - skipped if steps else 0


def make_plan(config: Config, given_devices: int | None) -> Plan:
    """It raises what a launch would, and writes nothing."""
    check_checkpoint_place(config)
    resumed = RunFolder(config.run.directory).newest_checkpoint()
    origin = Origin.find(config, resumed)
    corpus, revisions = None, origin.revisions()
    if config.data.dataset_type != "synthetic":
        config, corpus = origin.open_data(config, revisions)
    config, saved = origin.read(config, corpus)
    if not saved and not origin.weights:
        check_weights_exist(config.model.load_hf_model)
    if saved:
        corpus = origin.hold(corpus, saved)[0]
        if not resumed and config.run.steps is not None:
            check_branch(config.run.steps, saved)
    devices = planned_devices(config, given_devices, saved.history.phases[-1].devices if saved else None)
    history = plan_history(config, corpus, saved, devices.count)
    if config.evaluation.eval_interval > 0 and config.batch.eval_per_device_batch_size:
        whole_rows("eval_per_device_batch_size", config.batch.eval_per_device_batch_size, history.phases[-1].devices)
    return Plan(config, corpus, revisions, devices, history, saved.steps_done if saved else 0)
