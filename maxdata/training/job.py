"""Assembles a training job from a config, and runs it."""

import contextlib
import re

import jax
from jax.sharding import Mesh

from maxdata.config import Config
from maxdata.data.corpus import open_corpus, vocab_size_of
from maxdata.data.dataset import BatchDataset
from maxdata.data.report import report_use
from maxdata.distributed import cluster
from maxdata.distributed.iterator import MultiHostDataLoadIterator
from maxdata.distributed.layout import BatchLayout
from maxdata.distributed.mesh import create_mesh
from maxdata.distributed.preemption import watch_for_preemption
from maxdata.distributed.runtime import start_runtime
from maxdata.distributed.synthetic import SyntheticDataIterator
from maxdata.errors import Preempted
from maxdata.log import log_to_terminal, logger
from maxdata.model.decoder import training_flops_per_token
from maxdata.training.evaluation import Evaluator, eval_layout, has_reached_target
from maxdata.training.history import microbatches
from maxdata.training.loop import Loop
from maxdata.training.metrics import Recorder
from maxdata.training.optimizer import TrainState, weight_names
from maxdata.training.run_folder import RunFolder
from maxdata.training.sinks import open_sinks
from maxdata.training.start import Start, plan_start
from maxdata.training.step import Programs


def train(config: Config) -> None:
    start_runtime(config.runtime)
    log_to_terminal(cluster.host_index())
    with cluster.failing_together():
        mesh = create_mesh(config)
        log_to_terminal(jax.process_index())  # On a TPU pod the two numberings can differ.
        is_synthetic = config.data.dataset_type == "synthetic"
        corpus = None if is_synthetic else open_corpus(config.data, "train", config.run.base_output_directory)
        config = config.with_vocab_size(vocab_size_of(config.data, corpus.recipe.tokenizer if corpus else None))
        folder = RunFolder(config.run.directory)
        start = plan_start(config, corpus, folder, mesh.size)
        if start.progress.steps_done >= start.steps:
            logger.info(f"The run has done {start.progress.steps_done} steps already. A larger steps extends it.")
            return
        if has_reached_target(start.progress.eval_loss, config.evaluation):
            return
        with contextlib.ExitStack() as resources:
            loop = _assemble(config, mesh, folder, start, resources)
            try:
                loop.run(start.steps)
            except Preempted:
                report_use(start.corpus, loop.progress.data_position)
                raise
        report_use(start.corpus, loop.progress.data_position)


def _assemble(config: Config, mesh: Mesh, folder: RunFolder, start: Start, resources: contextlib.ExitStack) -> Loop:
    is_preempted = watch_for_preemption()
    progress, phase = start.progress, start.progress.history[-1]
    layout = BatchLayout(mesh, phase.batch_rows, microbatches(phase, mesh.size), config.expansion_factor_real_data)
    if start.corpus:
        dataset = BatchDataset(start.corpus, layout.rows, start=start.position)
        batches = MultiHostDataLoadIterator(dataset, mesh, layout=layout)
    else:
        batches = SyntheticDataIterator(config, mesh, layout=layout).data_generator
    resources.callback(batches.close)
    batches.local_iterator.start_prefetch()  # The first blocks are built while the model is set up.

    programs = Programs(config.model, config.optimizer, mesh)
    _describe(config, layout, programs, folder)
    for source in start.corpus.sources if start.corpus else ():
        megabytes = sum(file.size for file in source.files) / 1e6
        logger.info(f"Training on {source.settings.files}: {len(source.files)} file(s), {megabytes:,.1f} MB.")
    evaluator = None
    if config.evaluation.eval_interval > 0:
        evaluator = Evaluator(config, programs, eval_layout(config.batch, phase, layout))
        resources.callback(evaluator.close)
    state = _load_or_create_state(start, programs)

    checkpoints = None
    if config.checkpoint.enable_checkpointing:
        from maxdata.training.checkpoints import Checkpoints  # Orbax is slow to import.

        checkpoints = Checkpoints(folder.checkpoints, config.checkpoint)
        resources.callback(checkpoints.close)
    sinks = []
    if jax.process_index() == 0:  # Only now, so that a launch that is refused leaves the run's records alone.
        folder.record_launch(config, progress.history)
        sinks = open_sinks(config.run, folder, range(progress.steps_done, start.steps))
    for sink in sinks:
        resources.callback(sink.close)
    length = config.batch.max_target_length
    recorder = Recorder(sinks, layout.rows * length / mesh.size, training_flops_per_token(config.model, length))
    train_step = cluster.starting_together(programs.train_step(layout, progress.schedule_steps))
    return Loop(state, progress, batches, train_step, recorder, evaluator, checkpoints, config.checkpoint, is_preempted)


def _load_or_create_state(start: Start, programs: Programs) -> TrainState:
    if not start.state_checkpoint and not start.weights_checkpoint:
        return programs.create_state()
    from maxdata.training.checkpoints import restore_state, restore_weights

    if start.weights_checkpoint:
        logger.info(f"Loading weights from {start.weights_checkpoint}")
        return programs.create_state(restore_weights(start.weights_checkpoint, programs.abstract_state.params))
    assert start.state_checkpoint
    return restore_state(start.state_checkpoint, programs.abstract_state)


def _describe(config: Config, layout: BatchLayout, programs: Programs, folder: RunFolder) -> None:
    mesh, params = layout.mesh, programs.abstract_state.params
    parameters = sum(weight.size for weight in jax.tree.leaves(params))
    axes = " ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    logger.info(f"Run folder: {folder.path}")
    logger.info(f"{mesh.size} {mesh.devices.flat[0].platform} device(s) on {jax.process_count()} host(s): {axes}")
    logger.info(f"number parameters: {parameters / 1e9:.3f} billion ({parameters:,})")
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
