"""The run that a launch would make of a config: where it starts, its steps, and the rows of each source."""

import dataclasses
import sys
from collections.abc import Sequence

from maxdata.checking.hardware import Devices, check_weights_exist, planned_devices
from maxdata.config import Config
from maxdata.config.batch_size import whole_rows
from maxdata.config.schema import DEFAULT_STEPS
from maxdata.data.cookbook import Cookbook
from maxdata.data.corpus import Corpus, open_corpus
from maxdata.data.history import History
from maxdata.data.manifest import Manifest
from maxdata.data.mixture import StagedMixture
from maxdata.errors import ConfigError, DataError
from maxdata.storage import Location
from maxdata.training.checkpoint_paths import can_hold_checkpoints, find_checkpoint
from maxdata.training.progress import Progress, read_fitting
from maxdata.training.run_folder import RunFolder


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
            steps = max(self.config.optimizer.learning_rate_schedule_steps, 0) or DEFAULT_STEPS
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
    checkpoint = _state_checkpoint(config)
    origin = RunFolder(checkpoint.parent.parent) if checkpoint else None
    corpus, revisions = None, origin.read_revisions() if origin else {}
    if config.data.dataset_type != "synthetic":
        corpus = open_corpus(config.data, "train", config.run.base_output_directory, revisions)
    config = config.with_vocab_size((corpus.cookbook if corpus else Cookbook(config.data)).vocab_size())
    saved = read_fitting(checkpoint, config.model, with_adapters=True) if checkpoint else None
    if not saved and (weights := config.checkpoint.load_parameters_path):
        read_fitting(find_checkpoint("load_parameters_path", weights), config.model, with_adapters=False)
    elif not saved:
        check_weights_exist(config.model.load_hf_model)
    if saved and origin:
        corpus = _as_the_run_knows_it(corpus, saved, origin)

    step, history = (saved.steps_done, saved.history) if saved else (0, History())
    steps = config.run.steps
    if origin and origin.path != config.run.directory and steps is not None and steps <= step:
        raise ConfigError(f"steps={steps} leaves a branch at step {step} nothing to do. It counts from step 0.")
    source_rows = saved.data_position.get("source_rows", []) if saved else []
    devices = planned_devices(config, given_devices, history.phases[-1].devices if saved else None)
    row = sum(source_rows) if source_rows or not step else history.rows_of_step(step - 1).stop
    history = history.with_batches(step, row, config.batch, config.data, devices.count)
    if corpus:
        history = dataclasses.replace(history, stages=history.stages or list(corpus.stages))
        history = history.with_weights(source_rows, corpus.weights(), config.data)
    if config.evaluation.eval_interval > 0 and config.batch.eval_per_device_batch_size:
        whole_rows("eval_per_device_batch_size", config.batch.eval_per_device_batch_size, history.phases[-1].devices)
    return Plan(config, corpus, revisions, devices, history, step)


def _state_checkpoint(config: Config) -> Location | None:
    folder, keeps_checkpoints = RunFolder(config.run.directory), config.checkpoint.enable_checkpointing
    if keeps_checkpoints and not can_hold_checkpoints(folder.path):
        raise ConfigError(
            f"base_output_directory: Orbax writes checkpoints to a disk or to gs://, not to {folder.path}."
        )
    if (newest := folder.newest_checkpoint()) and not keeps_checkpoints:
        raise ConfigError(
            f"{folder.path} holds checkpoints. Choose another run_name, or set enable_checkpointing=true."
        )
    given = config.checkpoint.load_full_state_path
    return newest or (find_checkpoint("load_full_state_path", given) if given else None)


def _as_the_run_knows_it(corpus: Corpus | None, saved: Progress, origin: RunFolder) -> Corpus | None:
    digest = None if corpus else "synthetic"
    if corpus and saved.data_position:
        known = (origin.read_manifest() or Manifest.of(corpus)).first(len(saved.data_position["source_rows"]))
        corpus, digest = known.hold(corpus, origin.manifest)[0], known.digest()
    if saved.data_digest != digest:
        raise DataError(f"{origin.path} was trained on other data, or with other data settings. Use a new run_name.")
    return corpus
