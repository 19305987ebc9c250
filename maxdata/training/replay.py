"""The rows of any steps of a run, past or planned, without a model."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from maxdata.config import Config
from maxdata.data.corpus import Corpus, open_corpus
from maxdata.data.stream import Stream
from maxdata.errors import DataError
from maxdata.log import logger
from maxdata.training.history import Phase, continue_history, rows_of_step
from maxdata.training.run_folder import RunFolder


def replay(config: Config, steps: range) -> Iterator[dict[str, Any]]:
    corpus, history = _follow_run(config, open_corpus(config.data, "train", config.run.base_output_directory))
    with contextlib.closing(Stream(corpus, writes_ledger=corpus.ledger_directory is None)) as stream:
        for step in steps:
            wanted = rows_of_step(history, step)
            rows = stream.locate(wanted.start, wanted.stop)
            if not rows:
                return
            batch = stream.read(rows, len(rows))
            for place, row in enumerate(rows):
                yield {
                    "step": step,
                    "row": place,
                    "source": row.source.settings.name,
                    **{name: field[place].tolist() for name, field in batch.items()},
                    "documents": [{"file": file, "record": record} for file, record in row.documents()],
                }


def _follow_run(config: Config, corpus: Corpus) -> tuple[Corpus, list[Phase]]:
    folder = RunFolder(config.run.directory)
    if history := folder.read_history():
        try:
            data = config.data.model_copy(update={"num_epoch": history[-1].num_epoch})
            return dataclasses.replace(folder.adopt(corpus), config=data), history
        except DataError:
            if folder.newest_checkpoint():
                raise
            logger.warning(f"{folder.path} used other data and has no checkpoint. Showing what a new run would read.")
    return corpus, continue_history([], 0, 0, config, _assumed_devices(config))


def _assumed_devices(config: Config) -> int:
    if config.batch.global_batch_size:
        return 1
    import jax

    jax.config.update("jax_platforms", "cpu")  # Leaves any accelerator to the job that may be using it.
    devices = jax.device_count()
    logger.warning(f"Assuming {devices} device(s). Set global_batch_size, or name an existing run, for another batch.")
    return devices
