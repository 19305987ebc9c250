"""What is measured, against what, and the target for the ratio of the two."""

import dataclasses
from collections.abc import Callable, Sequence

import tpu
from loading import GROWTH, LEVANTER, MAXTEXT_IDS, MAXTEXT_TEXT, OURS_GPT2, OURS_LLAMA2, Loading
from training import CHECKPOINT_PERIOD, LARGE, SMALL, Model, Training, rate
from workspace import Workspace


class Repeat:
    def __init__(self, work: Workspace, index: int) -> None:
        self.work, self.index, self.loading, self.training = work, index, Loading(work), Training(work)


Measure = Callable[[Repeat], Sequence[float]]  # Ours, then theirs.


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    against: str
    unit: str
    target: float | None  # None for a row that only explains another.
    measure: Measure
    needs_tpu_compiler: bool = False  # Its figures are exact, so they are not repeated.

    @property
    def less_is_better(self) -> bool:
        return self.unit != "tokens/s"


def _alternating(ours: Callable[[Loading], float], theirs: Callable[[Loading], float]) -> Measure:
    def measure(repeat: Repeat) -> list[float]:
        order = -1 if repeat.index % 2 else 1
        return [side(repeat.loading) for side in (ours, theirs)[::order]][::order]

    return measure


def _from_compiler(figure: Callable[[dict], float]) -> Measure:
    def measure(repeat: Repeat) -> list[float]:
        ours, theirs = tpu.compiled(repeat.work)
        return [figure(ours), min(map(figure, theirs))]

    return measure


def _step_rows(model: Model) -> dict[str, Row]:
    return {
        f"step-{model.name}": Row(
            f"Training step, {model.name} parameters", "MaxText, tuned", "tokens/s", 1.3,
            lambda repeat: [rate(side) for side in repeat.training.step(model)],
        ),
        f"temporaries-{model.name}": Row(
            f"XLA temporaries of the {model.name} step", "MaxText at its leanest", "B", 0.5,
            lambda repeat: repeat.training.temporaries(model),
        ),
    }  # fmt: skip


ROWS = {
    "cold-maxtext": Row(
        "Raw text to batches, cold cache, Llama 2's SentencePiece model", "MaxText, tuned", "tokens/s", 5,
        _alternating(lambda read: read.cold(OURS_LLAMA2), lambda read: read.after_start(MAXTEXT_TEXT)),
    ),
    "cold-levanter": Row(
        "Raw text to batches, cold cache, GPT-2's `tokenizer.json`", "Levanter's cache build", "tokens/s", 10,
        _alternating(lambda read: read.cold(OURS_GPT2), Loading.levanter_build),
    ),
    "warm-levanter": Row(
        "Warm cache to device batches", "Levanter on its cache", "tokens/s", 10,
        _alternating(lambda read: read.warm(OURS_GPT2), lambda read: read.after_start(LEVANTER)),
    ),
    "cold-tokenizer": Row(
        "Raw text to batches, cold cache, GPT-2's `tokenizer.json`", "The tokenizer alone", "tokens/s", 0.8,
        _alternating(lambda read: read.cold(OURS_GPT2), lambda read: read.tokenizer("encode")),
    ),
    "cold-limit": Row(
        "The limit of that: only loading the tokenizer, parsing and encoding", "The tokenizer alone", "tokens/s", None,
        _alternating(lambda read: read.tokenizer("read"), lambda read: read.tokenizer("encode")),
    ),
    "warm-maxtext": Row(
        "Warm cache to device batches", "MaxText on token ids, tuned", "tokens/s", 20,
        _alternating(lambda read: read.warm(OURS_LLAMA2), lambda read: read.after_start(MAXTEXT_IDS)),
    ),
    "start": Row(
        "Command to first finished step, cold caches", "MaxText", "s", 0.5,
        lambda repeat: repeat.training.start(),
    ),
    **_step_rows(SMALL),
    **_step_rows(LARGE),
    "real-data": Row(
        "Training on real data, warm cache", "Our `dataset_type=synthetic`", "tokens/s", 0.98,
        lambda repeat: repeat.training.overheads["data"],
    ),
    "checkpoints": Row(
        f"Training with a checkpoint every {CHECKPOINT_PERIOD} steps", "Ours without checkpoints", "tokens/s", 0.97,
        lambda repeat: repeat.training.overheads["checkpoints"],
    ),
    "memory": Row(
        f"Loader memory at {GROWTH} times the corpus", "Ours at its own size", "B", 1.2,
        _alternating(lambda read: read.peak_memory(GROWTH), lambda read: read.peak_memory(1)),
    ),
    "tpu-memory": Row(
        "Memory per TPU chip, compiled", "MaxText", "B", 1,
        _from_compiler(lambda step: step["memory_bytes"]), needs_tpu_compiler=True,
    ),
    "tpu-collectives": Row(
        "Bytes in collectives per chip and step, compiled", "MaxText", "B", 1,
        _from_compiler(tpu.collective_bytes), needs_tpu_compiler=True,
    ),
}  # fmt: skip
