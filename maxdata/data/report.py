"""Says what a stream has used and left out so far."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from maxdata.data.corpus import Corpus
from maxdata.data.stream import Position, Stream
from maxdata.log import logger

_LOSSES = {
    "empty_records": "empty records skipped",
    "bad_records": "bad records skipped",
    "truncated_tokens": "tokens cut off by use_truncation",
    "repaired_records": "records with unpaired surrogates replaced",
}


def report_use(corpus: Corpus | None, state: dict[str, Any]) -> None:
    if corpus and state and logger.isEnabledFor(logging.INFO):
        for line in describe_use(corpus, Position.from_state(state)):
            logger.info(line)


def describe_use(corpus: Corpus, position: Position) -> Iterator[str]:
    """One line per source, from its ledger."""
    kind = "Source" if corpus.recipe.role == "train" else "Evaluation source"
    with contextlib.closing(Stream(corpus, writes_ledger=False)) as stream:
        for source, rows in zip(stream.sources, position.source_rows, strict=True):
            tally = source.tally(rows)
            facts = [f"{rows} rows ({rows / position.row:.1%} of all)"]
            facts += [f"{rows / source.epoch_rows:.2f} epochs"] if source.epoch_rows else []
            facts += [f"drawn from {tally['documents']} documents of {tally['tokens']} tokens"]
            facts += [f"{tally[name]} {words}" for name, words in _LOSSES.items() if tally[name]]
            yield f"{kind} {source.settings.name}: {', '.join(facts)}."
