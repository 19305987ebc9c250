"""Turns SIGTERM into a step at which all hosts stop."""

import signal
import threading
from collections.abc import Callable

from jax.experimental import multihost_utils

from maxdata.distributed import cluster


def watch_for_preemption() -> Callable[[int], bool]:
    """Returns a function to call after every step, on every host."""
    if cluster.client() is not None:
        return multihost_utils.reached_preemption_sync_point  # jax.distributed has its own handler.
    signalled = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: signalled.set())
    return lambda _: signalled.is_set()
