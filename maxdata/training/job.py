"""Assembles a training job from a config, and runs it."""

import contextlib
import dataclasses
import re

import jax
from jax.sharding import Mesh

from maxdata.config import Config
from maxdata.data.accounting import describe_accounts, take_account
from maxdata.data.corpus import Corpus
from maxdata.data.stream import Position
from maxdata.distributed import cluster
from maxdata.distributed.layout import BatchLayout
from maxdata.distributed.mesh import joined_mesh
from maxdata.distributed.preemption import watch_for_preemption
from maxdata.errors import DataError, Preempted
from maxdata.log import logger
from maxdata.training.evaluation import Evaluator, eval_layout, has_reached_target
from maxdata.training.feed import Feed
from maxdata.training.kernel_choice import with_kernel
from maxdata.training.loop import Loop
from maxdata.training.metrics import Recorder
from maxdata.training.optimizer import TrainState, weight_names
from maxdata.training.parameters import frozen_weights, load_parameters
from maxdata.training.progress import Progress
from maxdata.training.run_folder import RunFolder
from maxdata.training.sinks import open_sinks
from maxdata.training.start import Start, plan_start
from maxdata.training.step import Programs
from maxdata.training.store_check import check_store


def train(config: Config) -> None:
    with joined_mesh(config) as mesh:
        check_store(config)
        folder = RunFolder(config.run.directory)
        start = plan_start(config, folder, mesh.size)
        if start.progress.steps_done >= start.steps:
            logger.info(f"The run has done {start.progress.steps_done} steps already. A larger steps extends it.")
            return
        if has_reached_target(start.progress.eval_loss, config.evaluation):
            return
        with contextlib.ExitStack() as resources:
            loop = _assemble(start.config, mesh, folder, start, resources)
            try:
                loop.run(start.steps)
            except (Preempted, DataError):
                with contextlib.suppress(DataError):  # The fault that ends the run matters more.
                    _account(start.corpus, loop.progress, folder)
                raise
        _account(start.corpus, loop.progress, folder)


def _account(corpus: Corpus | None, progress: Progress, folder: RunFolder) -> None:
    if corpus and progress.data_position and jax.process_index() == 0:
        accounts = take_account(corpus, Position.from_state(progress.data_position), progress.trained)
        for line in describe_accounts(accounts, counts_all=not progress.trained.from_step):
            logger.info(line)
        if progress.trained.from_step:
            logger.info(f"Trained rows and tokens are counted from step {progress.trained.from_step} on.")
        folder.record_accounts(progress, accounts)


def _assemble(config: Config, mesh: Mesh, folder: RunFolder, start: Start, resources: contextlib.ExitStack) -> Loop:
    is_preempted, progress = watch_for_preemption(), start.progress
    feed = Feed(config, mesh, start)
    resources.callback(feed.close)

    programs = Programs(with_kernel(config, mesh), config.optimizer, mesh)
    _describe(config, feed.layout, programs, folder)
    for source in start.corpus.sources if start.corpus else ():
        megabytes, formats = sum(file.size for file in source.files) / 1e6, ", ".join(source.recipe.formats)
        if any(source.weights):
            logger.info(
                f"Training on {source.settings.files}: {len(source.files)} file(s), {megabytes:,.1f} MB of {formats}."
            )
    evaluator = None
    if config.evaluation.eval_interval > 0:
        phase = progress.history.phases[-1]  # After any ramp.
        evaluator = Evaluator(
            config, programs, eval_layout(config.batch, phase, feed.layout), start.revisions, start.corpus
        )
        resources.callback(evaluator.close)
    state, progress = _load_or_create_state(start, programs, mesh)

    checkpoints = None
    if config.checkpoint.enable_checkpointing:
        from maxdata.training.checkpoints import Checkpoints  # Orbax is slow to import.

        checkpoints = Checkpoints(folder.checkpoints, config.checkpoint)
        resources.callback(checkpoints.close)
    sinks = []
    if jax.process_index() == 0:  # Only now, so that a launch that is refused leaves the run's records alone.
        folder.record_launch(config, progress.history, start.manifest, start.revisions)
        sinks = open_sinks(config, folder, range(progress.steps_done, start.steps))
    for sink in sinks:
        resources.callback(sink.close)
        cluster.before_forced_exit(sink.flush)
    recorder = Recorder(config, mesh, folder, sinks, progress)
    resources.callback(recorder.close)
    return Loop(state, progress, feed, programs, recorder, evaluator, checkpoints, config.checkpoint, is_preempted)


def _load_or_create_state(start: Start, programs: Programs, mesh: Mesh) -> tuple[TrainState, Progress]:
    config, progress = start.config, start.progress
    if start.state_checkpoint:
        from maxdata.training.checkpoints import restore_state

        frozen = frozen_weights(config, start.state_checkpoint, mesh) if progress.frozen else {}
        return restore_state(start.state_checkpoint, programs.abstract_state, frozen), progress
    if not start.weights_checkpoint and not config.model.load_hf_model:
        return programs.create_state(), progress
    loaded = load_parameters(config, start.weights_checkpoint, mesh)
    return programs.create_state(loaded.parameters), dataclasses.replace(progress, frozen=loaded.frozen)


def _describe(config: Config, layout: BatchLayout, programs: Programs, folder: RunFolder) -> None:
    mesh, params = layout.mesh, programs.abstract_state.params
    parameters, adapters = (
        sum(leaf.size for leaf in jax.tree.leaves(tree)) for tree in programs.abstract_state.parameters
    )
    axes = " ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    logger.info(f"Run folder: {folder.path}")
    logger.info(f"{mesh.size} {mesh.devices.flat[0].platform} device(s) on {jax.process_count()} host(s): {axes}")
    logger.info(f"number parameters: {parameters / 1e9:.3f} billion ({parameters:,})")
    if adapters:
        logger.info(f"They are frozen. LoRA trains {adapters:,} more, on {', '.join(params)}.")
    logger.info(f"A step has {layout.rows} rows of {config.max_target_length} in {layout.microbatches} microbatch(es).")
    if layout.loaded_rows > layout.rows:
        logger.info(
            f"{layout.loaded_rows - layout.rows} placeholder rows fill it up; "
            f"{jax.process_count() - layout.host_share().turns.count} host(s) hold only placeholder rows."
        )
    names = jax.tree.leaves(weight_names(params))
    for pattern in config.optimizer.adamw_mask:
        if not any(re.search(pattern, name) for name in names):
            logger.warning(f"adamw_mask has {pattern!r}, which matches none of the weights: {', '.join(names)}.")
