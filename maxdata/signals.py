"""Hands SIGTERM, Ctrl-C and SIGHUP to a thread.

A Python handler would wait for the main thread to return from a compile or a step.
"""

import contextlib
import functools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from maxdata.errors import Preempted
from maxdata.log import go_on_unread, logger

INTERRUPTED_STATUS = 128 + signal.SIGINT
ECHO_SECONDS = 0.2  # A wrapper such as `timeout` passes on the Ctrl-C that the whole process group has just had.

_STOPPING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_JOINING_SECONDS = 20  # A host that left before it has joined the cluster would keep the others waiting.

_handlers: list[Callable[[], object]] = []
_had_handler = threading.Event()


def hold() -> None:
    """From now on a signal is kept for `handled_by`. This needs no JAX, so it can come before that import."""
    for number in _STOPPING:
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda *_: go_on_unread())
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
    threading.Thread(target=_listen, args=(reader,), name="signal-watch", daemon=True).start()
    return writer


def _listen(reader: int) -> None:
    stopping, interrupted_at = threading.Thread(target=_stop, name="stop", daemon=True), None
    while True:
        number = os.read(reader, 1)[0]
        if number == signal.SIGINT and interrupted_at and time.monotonic() > interrupted_at + ECHO_SECONDS:
            os._exit(INTERRUPTED_STATUS)
        if number in _STOPPING and stopping.ident is None:
            go_on_unread()
            stopping.start()
        if number == signal.SIGINT and not interrupted_at:
            interrupted_at = time.monotonic()
            notice = "Stopping, with a save if there are new steps. Press Ctrl-C again to leave at once."
            threading.Thread(target=logger.warning, args=(notice,), daemon=True).start()  # The terminal may be stuck.


def _stop() -> None:
    if not _had_handler.wait(_JOINING_SECONDS):
        os._exit(Preempted.exit_status)
    for handler in _handlers[:]:
        handler()
