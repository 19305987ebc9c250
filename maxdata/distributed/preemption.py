"""Turns a stopping signal to any host into a moment at which all hosts stop.

JAX's own sync point would miss a signal that comes before the first step of a resumed run.
"""

import contextlib
import threading
from collections.abc import Iterator

import jax

from maxdata import signals
from maxdata.distributed import cluster
from maxdata.errors import Preempted


class Preemption:
    def __init__(self) -> None:
        self._asked, self._due_at = 0, float("inf")
        self._agreeing = threading.Lock()

    def is_due(self) -> bool:
        """Every host must ask at the same points. Until a signal comes, this costs no request."""
        with self._agreeing:
            self._asked += 1
            return self._asked >= self._due_at

    def agree(self) -> None:
        """Holds each host where it is, to find the first point that none has passed."""
        with self._agreeing:
            furthest = self._asked
            if cluster.client() is not None:
                cluster.post(f"asked/{cluster.host_index()}", self._asked)
                cluster.meet("the stop")
                if cluster.host_index() == 0:
                    cluster.post("furthest", max(cluster.collect("asked")))
                furthest = cluster.receive("furthest")
            self._due_at = furthest + 1
            if not furthest:  # Blocks and compiling could take longer than a scheduler waits.
                message = "Stopped on request before the first step, so there is nothing to save."
                cluster.end_job(message, Preempted.exit_status)


def take_over_signals() -> None:
    """Call this before joining the cluster."""
    jax.config.update("jax_enable_preemption_service", False)
    signals.hold()


@contextlib.contextmanager
def watching_for_preemption() -> Iterator[Preemption]:
    preemption = Preemption()
    if cluster.client() is None:
        with signals.handled_by(preemption.agree):
            yield preemption
        return

    def await_request() -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError, cluster.HostsOutOfStep):  # The job is ending anyway.
            if cluster.receive("stop"):
                preemption.agree()

    watcher = threading.Thread(target=await_request, name="preemption-watch", daemon=True)
    watcher.start()
    with signals.handled_by(lambda: cluster.post("stop", True)):
        yield preemption
    cluster.post("stop", False)
    watcher.join()
