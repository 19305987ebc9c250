"""Lets hosts agree through JAX's coordination service, which involves no device and so never waits for a step.

A host's requests do not grow with the cluster. Each host must use a topic equally often.
"""

import collections
import contextlib
import dataclasses
import json
import os
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax._src import distributed  # JAX has no public name for its key-value client.

from maxdata.errors import DataError, MaxdataError
from maxdata.log import report_failure

NO_COORDINATOR = "Host 0, which coordinates the job, does not answer. It has died, is stuck or is cut off."

_FAILURE_KEY = "failure"
_FOREVER_SECONDS = 10**9
_TIDY_UP_SECONDS = 3
_ROLL_CALL_SECONDS = 10
_LEAVING_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Activity:
    """What the main thread is at. All hosts go through the same ones, so the numbers tell who is behind."""

    number: int
    text: str
    is_setup: bool


activity = Activity(0, "start-up", True)
meeting_seconds = 1800.0  # How long a host waits for the others, unless a watchdog sees to that.

_rounds: collections.Counter[str] = collections.Counter()
_last_acts: list[Callable[[], None]] = []
_before_calls: list[Callable[[], None]] = []


class HostsOutOfStep(MaxdataError):
    """Some host did not come to a meeting."""


def client() -> Any:
    """None if this process is alone."""
    return distributed.global_state.client


def host_index() -> int:
    """Unlike jax.process_index(), this works when the devices could not be started."""
    return int(distributed.global_state.process_id)


def host_count() -> int:
    return int(distributed.global_state.num_processes)


def waiting_for(text: str, is_setup: bool = False) -> None:
    global activity
    activity = Activity(activity.number + 1, text, is_setup)


def post(key: str, value: Any, overwrite: bool = False) -> bool:
    """False if another host was first, whose value then stands."""
    try:
        client().key_value_set(f"maxdata/{key}", json.dumps(value), allow_overwrite=overwrite)
    except jax.errors.JaxRuntimeError:
        return False
    return True


def receive(key: str) -> Any:
    """Waits until it is posted."""
    return json.loads(client().blocking_key_value_get(f"maxdata/{key}", _FOREVER_SECONDS * 1000))


def peek(key: str) -> Any:
    """None if it is not posted."""
    try:
        return json.loads(client().key_value_try_get(f"maxdata/{key}"))
    except jax.errors.JaxRuntimeError as error:
        if "NOT_FOUND" not in str(error):
            raise
        return None


def collect(folder: str) -> list[Any]:
    """All that is posted below a key. Its cost grows with the cluster, so leave it to one host."""
    return [json.loads(text) for _, text in sorted(client().key_value_dir_get(f"maxdata/{folder}/"))]


def meet(topic: str, timeout_seconds: float | None = None) -> None:
    if client() is not None:
        _wait_for_all(_next_round(topic), timeout_seconds)


def first_given(topic: str, value: Any) -> Any:
    """A meeting after which all hosts have the same one of their JSON values that are not None, if there is any."""
    if client() is None:
        return value
    key = _next_round(topic)
    if value is not None and not post(key, value) and peek(key) is None:
        raise HostsOutOfStep(NO_COORDINATOR)
    _wait_for_all(key)
    return peek(key)


def from_host_0(topic: str, value: Any) -> Any:
    return first_given(topic, value if jax.process_index() == 0 else None)


def _next_round(topic: str) -> str:
    _rounds[topic] += 1
    return f"{topic}/{_rounds[topic]}"


def _wait_for_all(key: str, timeout_seconds: float | None = None) -> None:
    try:
        client().wait_at_barrier(f"maxdata/{key}", int((timeout_seconds or meeting_seconds) * 1000))
    except jax.errors.JaxRuntimeError as error:
        absent = ", ".join(re.findall(r"(?m)(?:^|task:)(\d+)$", str(error).partition("timed out task names")[2]))
        topic = key.rpartition("/")[0]
        raise HostsOutOfStep(
            f"Host {absent} did not come to {topic}. It has died, is stuck or is cut off."
            if absent
            else f"Not all hosts came to {topic}: {error}"
        ) from None


def starting_together(jitted: Any, *abstract_arguments: Any) -> Callable[..., Any]:
    """Hosts meet between compiling and the first call, since collectives allow only seconds to connect.

    Given the arguments' shapes, it starts to compile at once, in the background.
    """
    compiled = compiling = None
    if abstract_arguments:
        compiler = ThreadPoolExecutor(1, "compiler")
        compiling = compiler.submit(jitted.lower(*abstract_arguments).compile)
        compiler.shutdown(wait=False)

    def call(*arguments: Any) -> Any:
        nonlocal compiled
        purpose = activity
        for act in _before_calls:
            act()
        if compiled is None:
            waiting_for(f"the compiler or another host, before {purpose.text}", is_setup=True)
            compiled = compiling.result() if compiling else jitted.lower(*arguments).compile()
            meet("a first call")
        waiting_for(purpose.text, purpose.is_setup)  # Each batch of a long evaluation counts as progress.
        return compiled(*arguments)

    return call


@contextlib.contextmanager
def before_each_call(act: Callable[[], None]) -> Iterator[None]:
    """Of the functions from `starting_together`. Those are moments that all hosts share."""
    _before_calls.append(act)
    try:
        yield
    finally:
        _before_calls.remove(act)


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
        meet("the end")
    except MaxdataError as error:
        post(_FAILURE_KEY, [host_index(), error.exit_status, str(error)])
    except KeyboardInterrupt:
        post(_FAILURE_KEY, [host_index(), 130, "Interrupted."])
    except BrokenPipeError:
        post(_FAILURE_KEY, [host_index(), 141, "The output was closed."])
    except Exception:
        post(_FAILURE_KEY, [host_index(), 1, traceback.format_exc()])
    else:
        post(_FAILURE_KEY, None)
    has_failed_too.set()
    watcher.join()


def before_forced_exit(act: Callable[[], None]) -> None:
    """For what must be done even if the main thread never returns from a step that another host has left."""
    _last_acts.append(act)


def end_job(message: str, status: int) -> None:
    """Ends all hosts from any thread. With several hosts it needs `failing_together`."""
    if client() is None:
        leave(message, status)
    post(_FAILURE_KEY, [None, status, message])


def leave(message: str, status: int, tidily: bool = True) -> None:
    """Ends this host without a word to the others."""
    with _exiting(status):
        _report(message, status)
        if tidily:
            _do_last_acts()


def _await_failure(has_failed_too: threading.Event) -> None:
    try:
        failure = receive(_FAILURE_KEY)
    except jax.errors.JaxRuntimeError:
        return leave(NO_COORDINATOR, 1)
    if failure is None:
        return
    host, status, message = failure
    with _exiting(status):
        on_its_own = host is None or not has_failed_too.wait(_TIDY_UP_SECONDS)
        _report(f"Host {host} has stopped: {message}" if on_its_own and host is not None else message, status)
        try:
            meet("the exit", _ROLL_CALL_SECONDS)  # A broken collective does not say whose fault it is. This does.
        except HostsOutOfStep as absence:
            _report(str(absence), 1)
            _do_last_acts()
            time.sleep(1 if host_index() == 0 else 0)
            os._exit(1 if status == DataError.exit_status else status)  # What looked like a mistake was that absence.
        if on_its_own:
            _do_last_acts()
        client().shutdown()  # Waits for all hosts. One that loses its coordinator before that aborts.
        time.sleep(0.2 if host_index() == 0 else 0)


@contextlib.contextmanager
def _exiting(status: int) -> Iterator[None]:
    """The main thread may be stuck in a collective, and tidying up may get stuck too."""
    try:
        threading.Timer(_LEAVING_SECONDS, os._exit, [status]).start()
        yield
    finally:
        os._exit(status)


def _report(message: str, status: int) -> None:
    with contextlib.suppress(OSError):  # Nobody may be reading any more.
        report_failure(message, status)


def _do_last_acts() -> None:
    for act in _last_acts:
        with contextlib.suppress(Exception):
            act()
