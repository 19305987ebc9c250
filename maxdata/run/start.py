"""Works out where a launch starts (afresh, resumed or branched) and with which data, batch and schedule."""

import contextlib
import dataclasses
import uuid
from collections.abc import Collection
from pathlib import Path

import jax

from maxdata.config import Config
from maxdata.data.accounting import Trained
from maxdata.data.cache import Turns
from maxdata.data.chat.row_length import with_fitted_rows
from maxdata.data.corpus import Corpus, open_corpus, sources_in_use
from maxdata.data.files import hub
from maxdata.data.history import History, Phase
from maxdata.data.manifest import Manifest
from maxdata.data.order.correction import with_successors
from maxdata.data.stream import Position, Stream
from maxdata.distributed import cluster
from maxdata.errors import DataError
from maxdata.log import logger
from maxdata.run.agreement import corpus_facts, require_same
from maxdata.run.checkpoints.damage import check_records
from maxdata.run.checkpoints.paths import COMMIT_FILE, newest_written
from maxdata.run.folder import RunFolder
from maxdata.run.origin import Origin, check_branch, default_steps, plan_history
from maxdata.run.progress import Progress
from maxdata.storage import Location


@dataclasses.dataclass(frozen=True)
class Start:
    config: Config  # With its vocab_size.
    corpus: Corpus | None  # None for synthetic data.
    manifest: Manifest | None
    revisions: dict[str, str]
    progress: Progress
    steps: int
    state_checkpoint: Location | None
    weights_checkpoint: Location | None

    @property
    def position(self) -> Position | None:
        return Position.from_state(self.progress.data_position) if self.progress.data_position else None


def plan_start(config: Config, folder: RunFolder, devices: int, damaged: Collection[Location] = ()) -> Start:
    """Changes nothing that a run's checkpoints rely on. Host 0 prepares a run folder that has none."""
    resumed = _checkpoint_to_resume(config, folder, damaged)
    origin = Origin.find(config, resumed)
    if checkpoint := origin.state or origin.weights:
        require_same("where they start", {"the checkpoint": checkpoint.name}, "Give all of them the same one.")
        check_records(checkpoint)
    config, corpus, revisions = _open_data(config, origin)
    config, saved = origin.read(config, corpus)
    corpus, manifest, moved = origin.hold(corpus, saved)
    history = plan_history(config, corpus, saved, devices)

    step, position = (saved.steps_done, saved.data_position) if saved else (0, {})
    known_sources = len(position.get("source_rows", ()))
    data_digest = manifest.digest() if manifest else "synthetic"
    if corpus:
        corpus = dataclasses.replace(folder.with_ledgers(corpus), stages=history.stages)
        position = position and Position.from_state(position).with_sources(len(corpus.sources)).to_state()
    if cluster.client() is not None:
        _compare_data(config, corpus, revisions, history)

    if jax.process_index() == 0 and not resumed:
        folder.start_afresh(origin.folder, known_sources)
    elif jax.process_index() == 0 and corpus:
        folder.clear_ledgers(range(known_sources, len(corpus.sources)))
    cluster.meet("a ready run folder")
    if corpus and manifest and position:
        corpus = with_successors(corpus, Position.from_state(position), _turns())
        manifest = manifest.with_successors(corpus)
        with contextlib.closing(Stream(corpus, writes_ledger=False)) as stream:
            stream.check(Position.from_state(position))
            for files, source in zip(corpus.sources, stream.sources, strict=True):
                if files.successor_row is not None:  # A fault shows before the manifest has the successor.
                    source.reach(files.successor_row + 1)
            for index in moved:  # Other files with the same names and sizes must not take a source's place.
                if not corpus.sources[index].began_with_older_reading:  # Then its blocks have just been compared.
                    stream.read(stream.sources[index].locate(0, min(1, position["source_rows"][index])), 1)
    steps = _run_length(config, corpus, history)
    schedule_steps = _schedule_length(config, saved, steps)
    if saved and not resumed:
        check_branch(steps, saved)
    if resumed and config.checkpoint.load_full_state_path:
        logger.warning(
            "load_full_state_path is not used, because the run has a checkpoint. To rewind, use a new run_name."
        )
    if saved:
        logger.info(f"{'Resuming' if resumed else 'Branching'} from {origin.state}, at step {step}.")
        _report_batch(saved.history.phase_of(step), history.phase_of(step), devices)
    if corpus:
        _report_mixture(corpus, history, saved.rows_done if saved else 0)
    model, eval_loss = config.model.model_dump(mode="json"), saved.eval_loss if saved and resumed else None
    trained = saved.trained if saved else Trained([], [])
    progress = Progress(
        step, position, data_digest, history, schedule_steps, model, eval_loss, trained, saved.frozen if saved else None
    )
    return Start(config, corpus, manifest, revisions, progress, steps, origin.state, origin.weights)


def _open_data(config: Config, origin: Origin) -> tuple[Config, Corpus | None, dict[str, str]]:
    """Host 0 pins the hub datasets, since a branch may move while the hosts start."""
    if config.data.dataset_type == "synthetic":
        return config, None, {}
    revisions = origin.revisions()
    if jax.process_index() == 0:
        evaluated = config.data.eval_sources if config.evaluation.eval_interval > 0 else ()
        for source in (*sources_in_use(config.data), *evaluated):
            hub.pin(source.files, revisions)
    revisions, cache_scope = cluster.from_host_0("the hub's revisions", (revisions, uuid.uuid4().hex))
    config, corpus = origin.open_data(config, revisions, cache_scope)
    return *with_fitted_rows(config, corpus, revisions, _turns()), revisions


def _turns() -> Turns:
    return Turns(jax.process_index(), jax.process_count())


def _compare_data(config: Config, corpus: Corpus | None, revisions: dict[str, str], history: History) -> None:
    facts = corpus_facts(corpus) if corpus else {}
    if corpus and config.evaluation.eval_interval > 0:
        facts |= corpus_facts(open_corpus(config.data, "eval", config.run.base_output_directory, revisions, corpus))
    facts |= {"vocab_size": config.model.vocab_size, "the history of batches and weights": history}
    require_same("their data", facts, "Give all of them the same files and tokenizer.")


def _checkpoint_to_resume(config: Config, folder: RunFolder, damaged: Collection[Location]) -> Location | None:
    newest = newest_written(folder.checkpoints, damaged)
    facts = {"the newest checkpoint": newest.name} if newest else {}
    require_same("their run folder", facts, "Put base_output_directory on a disk that they share.")

    def may_be_an_unfinished_first_save(checkpoint: Location) -> bool:
        is_early = int(checkpoint.name) <= config.checkpoint.checkpoint_period
        return is_early and not isinstance(checkpoint, Path) and not (checkpoint / COMMIT_FILE).exists()

    if not newest and not all(map(may_be_an_unfinished_first_save, damaged)):
        raise DataError(
            f"Every checkpoint in {folder.checkpoints} is damaged.\n"
            "Restore one from a copy, or move them away to start again from step 0."
        )
    return newest


def _run_length(config: Config, corpus: Corpus | None, history: History) -> int:
    if config.run.steps is not None:
        return config.run.steps
    if corpus and corpus.config.num_epoch:
        logger.info("Counting rows, so that the schedule has a length. Set steps to start at once.")
        with contextlib.closing(Stream(corpus, _turns(), writes_ledger=jax.process_index() == 0)) as stream:
            return history.steps_for(stream.count_rows())
    return default_steps(config)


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
            f"gradient accumulation is {now.microbatches(devices)}."
        )


def _report_mixture(corpus: Corpus, history: History, row: int) -> None:
    for stage in history.stages[1:]:
        if stage.row >= row:
            shares = (f"{corpus.sources[source].settings.name} {share:.4g}" for source, share in stage.shares().items())
            logger.info(f"From step {history.first_step_from(stage.row)} on, the mixture is: {', '.join(shares)}.")
    for phase in history.phases:
        if phase.skipped_rows and phase.row > row:
            logger.info(f"At step {phase.step}, skip_data_steps passes over {phase.skipped_rows} rows.")
