"""The rows of any steps of a run, past or planned, without a model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from maxdata.config import Config
from maxdata.data.corpus import Corpus, open_corpus
from maxdata.data.history import History
from maxdata.data.manifest import Manifest
from maxdata.data.stream import Stream
from maxdata.errors import DataError
from maxdata.log import logger
from maxdata.training.run_folder import RunFolder


def replay(config: Config, steps: range) -> Iterator[dict[str, Any]]:
    corpus, history = follow_run(config)
    if not history:
        history = History().with_batches(0, 0, config.batch, config.data, _assumed_devices(config))
        history = history.with_weights([], corpus.weights(), config.data)
    corpus = dataclasses.replace(corpus, stages=history.stages)
    with contextlib.closing(Stream(corpus, writes_ledger=corpus.ledger_directory is None)) as stream:
        for step in steps:
            wanted = history.rows_of_step(step)
            rows = stream.locate(wanted.start, wanted.stop)
            if not rows:
                return
            for row in (row for row in rows if not corpus.sources[stream.sources.index(row.source)].root):
                raise DataError(f"The run does not know where {row.source.settings.name} lies. Name it, with a weight.")
            batch = stream.read(rows, len(rows))
            for place, row in enumerate(rows):
                yield {
                    "step": step,
                    "row": place,
                    "source": row.source.settings.name,
                    **{name: field[place].tolist() for name, field in batch.items()},
                    "documents": [{"file": file, "record": record} for file, record in row.documents()],
                }


def follow_run(config: Config) -> tuple[Corpus, History | None]:
    """The corpus as the config's run knows it, and that run's history, if it has begun."""
    folder = RunFolder(config.run.directory)
    history = folder.read_history()
    corpus = open_corpus(config.data, "train", config.run.base_output_directory, folder.read_revisions())
    if history:
        try:
            held, _ = Manifest.read(folder.manifest).hold(corpus, folder.manifest)
            data = config.data.model_copy(update={"num_epoch": history.phases[-1].num_epoch})
            history = dataclasses.replace(history, stages=history.stages or list(held.stages))
            if folder.newest_checkpoint() or _has_same_weights(held, history):
                return dataclasses.replace(folder.with_ledgers(held), config=data), history
        except DataError:
            if folder.newest_checkpoint():
                raise
        logger.warning(f"{folder.path} used other data and has no checkpoint. Taking what a new run would read.")
    return corpus, None


def _has_same_weights(corpus: Corpus, history: History) -> bool:
    return history.with_weights([], corpus.weights(), corpus.config).shares() == history.shares()


def _assumed_devices(config: Config) -> int:
    if config.batch.global_batch_size:
        return 1
    import jax

    jax.config.update("jax_platforms", "cpu")  # Leaves any accelerator to the job that may be using it.
    devices = jax.device_count()
    logger.warning(f"Assuming {devices} device(s). Set global_batch_size, or name an existing run, for another batch.")
    return devices
