"""Lets hosts agree through JAX's coordination service, which involves no device and so never waits for a step."""

import collections
import contextlib
import json
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import distributed  # JAX has no public name for its key-value client.

from maxdata.errors import MaxdataError
from maxdata.log import report_failure

_FAILURE_KEY = "maxdata/failure"
_FOREVER_MS = 10**12
_TIDY_UP_SECONDS = 3

_rounds: collections.Counter[str] = collections.Counter()
_last_acts: list[Callable[[], None]] = []


class HostsOutOfStep(MaxdataError):
    """Some host did not come to a meeting."""


def client() -> Any:
    """None if this process is alone."""
    return distributed.global_state.client


def host_index() -> int:
    """Unlike jax.process_index(), this works when the devices could not be started."""
    return int(distributed.global_state.process_id)


def exchange(topic: str, value: Any = None, timeout_seconds: float = 1800) -> list[Any]:
    """Every host's JSON value, in the order of jax.process_index(). Each must call this equally often per topic."""
    if client() is None:
        return [value]
    _rounds[topic] += 1
    folder, previous = (f"maxdata/{topic}/{round}/" for round in (_rounds[topic], _rounds[topic] - 1))
    client().key_value_set(f"{folder}{jax.process_index():06d}", json.dumps(value))
    try:
        client().wait_at_barrier(folder, int(timeout_seconds * 1000))
    except jax.errors.JaxRuntimeError as error:
        raise HostsOutOfStep(f"Not all hosts reached '{topic}': {error}") from None
    client().key_value_delete(f"{previous}{jax.process_index():06d}")  # Everyone is past reading it.
    return [json.loads(text) for _, text in sorted(client().key_value_dir_get(folder))]


def starting_together(jitted: Any) -> Callable[..., Any]:
    """Hosts meet between compiling and the first call, since collectives allow only seconds to connect."""
    compiled = None

    def call(*arguments: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            compiled = jitted.lower(*arguments).compile()
            exchange("a first call")
        return compiled(*arguments)

    return call


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """If any host fails inside this, all of them print why and exit with its status, whatever they wait for."""
    if client() is None:
        yield
        return
    has_failed_too = threading.Event()
    watcher = threading.Thread(target=_await_failure, args=(has_failed_too,), name="failure-watch", daemon=True)
    watcher.start()
    try:
        yield
        exchange("the end")
    except MaxdataError as error:
        _announce([host_index(), error.exit_status, str(error)])
    except KeyboardInterrupt:
        _announce([host_index(), 130, "Interrupted."])
    except BrokenPipeError:
        _announce([host_index(), 141, "The output was closed."])
    except Exception:
        _announce([host_index(), 1, traceback.format_exc()])
    else:
        _announce(None)
    has_failed_too.set()
    watcher.join()


def before_forced_exit(act: Callable[[], None]) -> None:
    """For what must be done even if the main thread never returns from a step that another host has left."""
    _last_acts.append(act)


def _announce(failure: list[Any] | None) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # The first announcement stands.
        client().key_value_set(_FAILURE_KEY, json.dumps(failure))


def _await_failure(has_failed_too: threading.Event) -> None:
    failure = json.loads(client().blocking_key_value_get(_FAILURE_KEY, _FOREVER_MS))
    if failure is None:
        return
    host, status, message = failure
    on_its_own = not has_failed_too.wait(_TIDY_UP_SECONDS)
    try:
        with contextlib.suppress(OSError):  # Nobody may be reading any more.
            report_failure(f"Host {host} has stopped: {message}" if on_its_own else message, status)
        for act in _last_acts if on_its_own else ():
            with contextlib.suppress(Exception):
                act()
        client().shutdown()  # Waits for all hosts. One that loses its coordinator before that aborts.
        time.sleep(0.2 if host_index() == 0 else 0)
    finally:
        os._exit(status)  # The main thread may be stuck in a collective.
