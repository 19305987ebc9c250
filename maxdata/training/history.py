"""A run's history of batch sizes, which says which rows each step took."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from maxdata.config import Config
from maxdata.config.batch_size import rows_per_step


@dataclasses.dataclass(frozen=True)
class Phase:
    """Steps from `step` on take `batch_rows` rows each, starting at `row`."""

    step: int
    row: int
    batch_rows: int
    devices: int  # That there were when the batch keys were set to `batch_keys`.
    batch_keys: dict[str, Any]
    num_epoch: int | None

    def first_row_of(self, step: int) -> int:
        return self.row + (step - self.step) * self.batch_rows


def continue_history(history: Sequence[Phase], step: int, row: int, config: Config, devices: int) -> list[Phase]:
    """The history with which `step` runs. Only a change to the batch keys changes the batch, not one of hardware."""
    keys = config.batch.model_dump(
        include={"global_batch_size", "per_device_batch_size", "gradient_accumulation_steps"}
    )
    if not history or history[-1].batch_keys != keys:
        phase = Phase(step, row, rows_per_step(config.batch, devices), devices, keys, config.data.num_epoch)
    elif history[-1].num_epoch != config.data.num_epoch:  # The step before may have been short.
        phase = dataclasses.replace(history[-1], step=step, row=row, num_epoch=config.data.num_epoch)
    else:
        return list(history)
    return [*history, phase]


def microbatches(phase: Phase, devices: int) -> int:
    """As many as keep a device's share of a microbatch at most what it was when the phase began."""
    return min(-(-phase.batch_keys["gradient_accumulation_steps"] * phase.devices // devices), phase.batch_rows)


def rows_of_step(history: Sequence[Phase], step: int) -> range:
    phase = next(phase for phase in reversed(history) if phase.step <= step)
    start = phase.first_row_of(step)
    return range(start, min([start + phase.batch_rows, *(later.row for later in history if later.step > step)]))
