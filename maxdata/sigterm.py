"""Hands SIGTERM to a thread. A Python handler would wait for the main thread to return from a compile or a step."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator

from maxdata.errors import Preempted

_JOINING_SECONDS = 20  # A host that left before it has joined the cluster would keep the others waiting.

_handlers: list[Callable[[], object]] = []
_had_handler = threading.Event()


def hold() -> None:
    """From now on a signal is kept for `handled_by`. This needs no JAX, so it can come before that import."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.set_wakeup_fd(_wakeup_pipe(), warn_on_full_buffer=False)


@contextlib.contextmanager
def handled_by(handler: Callable[[], object]) -> Iterator[None]:
    hold()  # A device's library may have taken the signal since.
    _handlers.append(handler)
    _had_handler.set()
    try:
        yield
    finally:
        _handlers.remove(handler)


@functools.cache
def _wakeup_pipe() -> int:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def listen() -> None:
        while os.read(reader, 1)[0] != signal.SIGTERM:
            pass
        if not _had_handler.wait(_JOINING_SECONDS):
            os._exit(Preempted.exit_status)
        for handler in _handlers[:]:
            handler()

    threading.Thread(target=listen, name="signal-watch", daemon=True).start()
    return writer
