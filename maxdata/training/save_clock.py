"""Says when `checkpoint_period_minutes` have passed, at the same step on every host."""

import time

from maxdata.distributed import cluster

_LONGEST_LOOK_SECONDS = 30.0  # Steps may slow down.


class SaveClock:
    """Host 0's clock decides. The hosts meet only at steps that it names, to hear of a save and of the next one."""

    def __init__(self, minutes: float, step: int) -> None:
        self._period_seconds = 60 * minutes
        self._saved_at = self._looked_at = time.monotonic()
        self._looked_step, self._next_look = step - 1, step

    def restart(self) -> None:
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        if not self._period_seconds or step < self._next_look:
            return False
        now, steps = time.monotonic(), step - self._looked_step
        left = self._saved_at + self._period_seconds - now
        ahead = min(left if left > 0 else self._period_seconds, _LONGEST_LOOK_SECONDS) / 2
        steps_ahead = min(int(ahead * steps / max(now - self._looked_at, 1e-6)), 2 * steps)
        is_due, self._next_look = cluster.from_host_0("the clock of the saves", (left <= 0, step + max(steps_ahead, 1)))
        self._looked_at, self._looked_step = now, step
        return bool(is_due)
