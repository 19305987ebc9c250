"""Works out where a launch starts (afresh, resumed or branched) and with which data, batch and schedule."""

import contextlib
import dataclasses

import jax

from maxdata.config import Config
from maxdata.config.schema import DEFAULT_STEPS
from maxdata.data import manifest
from maxdata.data.cache import Turns
from maxdata.data.corpus import Corpus
from maxdata.data.stream import Position, Stream
from maxdata.distributed import cluster
from maxdata.errors import ConfigError, DataError
from maxdata.log import logger
from maxdata.storage import Location
from maxdata.training.checkpoint_paths import find_checkpoint
from maxdata.training.history import Phase, continue_history, microbatches
from maxdata.training.run_folder import Progress, RunFolder


@dataclasses.dataclass(frozen=True)
class Start:
    corpus: Corpus | None  # None for synthetic data.
    progress: Progress
    steps: int
    state_checkpoint: Location | None
    weights_checkpoint: Location | None

    @property
    def position(self) -> Position | None:
        return Position.from_state(self.progress.data_position) if self.progress.data_position else None


def plan_start(config: Config, corpus: Corpus | None, folder: RunFolder, devices: int) -> Start:
    """Changes nothing in a run folder that has a checkpoint. Host 0 prepares one that has none."""
    resumed = _checkpoint_to_resume(config, folder)
    state_checkpoint = resumed or _given_checkpoint(config, "load_full_state_path")
    weights_checkpoint = None if state_checkpoint else _given_checkpoint(config, "load_parameters_path")
    if weights_checkpoint:
        Progress.read(weights_checkpoint, config.model)
    saved = Progress.read(state_checkpoint, config.model) if state_checkpoint else None

    origin = RunFolder(state_checkpoint.parent.parent) if state_checkpoint else None
    if corpus and origin and origin.manifest.exists():
        corpus = origin.adopt(corpus)
    data_digest = manifest.digest(corpus) if corpus else "synthetic"
    if saved and saved.data_digest != data_digest:
        raise DataError(
            f"The checkpoint {state_checkpoint} was trained on other data, or with other data settings.\n"
            "To keep only its weights, use a new run_name and load_parameters_path."
        )
    position = saved.data_position if saved else {}
    step, row = saved.steps_done if saved else 0, Position.from_state(position).row if position else 0
    if corpus and position:
        with contextlib.closing(Stream(corpus, writes_ledger=False)) as stream:
            stream.check(Position.from_state(position))
    corpus = folder.with_ledgers(corpus) if corpus else None
    history = continue_history(saved.history if saved else [], step, row, config, devices)
    if len(set(cluster.exchange("the data check", data_digest))) > 1:
        raise DataError("The hosts see different files or data settings. Give all of them the same config and corpus.")

    if not resumed and jax.process_index() == 0:
        folder.start_afresh(corpus, origin)
    cluster.exchange("a ready run folder")
    steps = _run_length(config, corpus, history[-1])
    schedule_steps = _schedule_length(config, saved, steps)
    if saved and not resumed and steps <= step:
        raise ConfigError(
            f"steps={steps} leaves a branch at step {step} nothing to do. It counts from the parent's start."
        )
    if resumed and config.checkpoint.load_full_state_path:
        logger.warning(
            "load_full_state_path is not used, because the run has a checkpoint. To rewind, use a new run_name."
        )
    if saved:
        logger.info(f"{'Resuming' if resumed else 'Branching'} from {state_checkpoint}, at step {step}.")
        _report_batch(saved.history[-1], history[-1], devices)
    model, eval_loss = config.model.model_dump(mode="json"), saved.eval_loss if saved and resumed else None
    progress = Progress(step, position, data_digest, history, schedule_steps, model, eval_loss)
    return Start(corpus, progress, steps, state_checkpoint, weights_checkpoint)


def _checkpoint_to_resume(config: Config, folder: RunFolder) -> Location | None:
    newest = folder.newest_checkpoint()
    if len(set(cluster.exchange("the newest checkpoint", newest and newest.name))) > 1:
        raise ConfigError(f"The hosts see different checkpoints in {folder.path}. Put it on a disk that they share.")
    if newest and not config.checkpoint.enable_checkpointing:
        raise ConfigError(
            f"{folder.path} holds checkpoints, and with enable_checkpointing=false its records would be overwritten.\n"
            "Choose another run_name, or switch checkpointing on to resume."
        )
    return newest


def _given_checkpoint(config: Config, key: str) -> Location | None:
    given = getattr(config.checkpoint, key)
    return find_checkpoint(key, given) if given else None


def _run_length(config: Config, corpus: Corpus | None, phase: Phase) -> int:
    if config.run.steps is not None:
        return config.run.steps
    if corpus and corpus.config.num_epoch:
        logger.info("Counting rows, so that the schedule has a length. Set steps to start at once.")
        turns = Turns(jax.process_index(), jax.process_count())
        with contextlib.closing(Stream(corpus, turns, writes_ledger=turns.rank == 0)) as stream:
            return phase.step + -(-(stream.count_rows() - phase.row) // phase.batch_rows)
    return max(config.optimizer.learning_rate_schedule_steps, 0) or DEFAULT_STEPS


def _schedule_length(config: Config, saved: Progress | None, steps: int) -> int:
    given = config.optimizer.learning_rate_schedule_steps
    if 0 < given < steps:
        logger.warning(f"learning_rate_schedule_steps={given} is less than steps={steps}: the rate is 0 from there on.")
    if given > 0 or not saved:
        return given if given > 0 else steps
    if steps != saved.schedule_steps:
        logger.warning(
            f"The run keeps its first learning-rate schedule of {saved.schedule_steps} steps, and holds the final "
            "rate after it. Set learning_rate_schedule_steps to change that."
        )
    return saved.schedule_steps


def _report_batch(before: Phase, now: Phase, devices: int) -> None:
    if now.batch_rows != before.batch_rows:
        logger.warning(
            f"The batch keys have changed: a step had {before.batch_rows} rows and now has {now.batch_rows}."
        )
    elif devices != now.devices:
        logger.warning(
            f"The run keeps its global batch of {now.batch_rows} rows, set on {now.devices} device(s). On {devices}, "
            f"gradient accumulation is {microbatches(now, devices)}."
        )
