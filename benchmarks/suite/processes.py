"""Runs the sides' scripts, each in a new process without a network, and collects what they report."""

import contextlib
import dataclasses
import json
import os
import select
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from sides.probe import MARK

ISOLATED = ["unshare", "--map-root-user", "--net"]
TURN_SECONDS = 0.25
SIDES = Path(__file__).resolve().parent / "sides"
_ON_CPU = {"JAX_PLATFORMS": "cpu"}
_UNFAIR = {"JAX_COMPILATION_CACHE_DIR", "PYTHONDONTWRITEBYTECODE"}  # A warm start, or one that compiles each import.

Figures = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Job:
    python: Path
    side: str
    task: str
    settings: list[str]
    environment: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def argv(self) -> list[str]:
        return [*ISOLATED, str(self.python), str(SIDES / f"run_{self.side}.py"), self.task, *self.settings]


class _Running:
    def __init__(self, job: Job) -> None:
        self.job, self.figures = job, {"steps": []}
        self.seconds, self.has_ended = 0.0, False  # Its clock runs only during its turns.
        self._output, self._parsed = bytearray(), 0
        self._process = subprocess.Popen(
            job.argv,
            env={name: os.environ[name] for name in os.environ.keys() - _UNFAIR} | _ON_CPU | job.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
        self._signal(signal.SIGSTOP)

    def progress(self) -> tuple[int, float]:
        steps = self.figures["steps"]
        return len(steps), self.seconds - (steps[-1]["seconds"] if steps else 0)

    def take_turn(self, is_alone: bool) -> None:
        started, before, pipe = time.perf_counter(), self.seconds, self._process.stdout.fileno()
        self._signal(signal.SIGCONT)
        while not self.has_ended and (is_alone or self.seconds - before < TURN_SECONDS):
            if select.select([pipe], [], [], TURN_SECONDS / 5)[0] and (chunk := os.read(pipe, 1 << 16)):
                self._output += chunk
            else:
                self.has_ended = self._has_exited()
            self.seconds = before + time.perf_counter() - started
            self._parse()
        self._signal(signal.SIGSTOP)
        if self.has_ended and self.close():
            sys.exit(f"{shlex.join(self.job.argv)}\nfailed:\n{self._output[-4000:].decode(errors='replace')}")

    def close(self) -> int:
        """Ends what is left of its process group, which holds nothing but what it started."""
        if self._process.returncode is None:
            self._signal(signal.SIGKILL)
            self._process.stdout.close()
        return self._process.wait()

    def _has_exited(self) -> bool:
        """Without reaping it, so that no other process can take the id of its group."""
        return bool(os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT))

    def _signal(self, number: int) -> None:
        os.killpg(self._process.pid, number)

    def _parse(self) -> None:
        end = self._output.rfind(b"\n") + 1
        lines, self._parsed = self._output[self._parsed : end].decode(errors="replace").splitlines(), end
        for figures in (json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK)):
            if "step" in figures:
                self.figures["steps"].append(figures | {"seconds": self.seconds})
            else:
                self.figures |= figures


def run_in_turns(jobs: list[Job]) -> list[Figures]:
    """One job runs at a time, with the others suspended, and the one that has done the fewest steps goes next.

    A machine's speed drifts by far more than the 2% that some rows ask about. This way all jobs meet the same drift.
    """
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(contextlib.closing(_Running(job))) for job in jobs]
        while waiting := [one for one in started if not one.has_ended]:
            min(waiting, key=_Running.progress).take_turn(is_alone=len(waiting) == 1)
    return [one.figures for one in started]


def require_isolation() -> None:
    if subprocess.run(shlex.join([*ISOLATED, "true"]), shell=True).returncode:
        sys.exit("The peers run only in a network namespace of their own, and `unshare` cannot make one here.")
