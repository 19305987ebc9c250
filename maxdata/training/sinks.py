"""Where metrics go: the log, metrics.jsonl, TensorBoard and a progress bar."""

import abc
import json
import mmap
import os
import sys
from pathlib import Path
from typing import Any

from maxdata.config import RunConfig
from maxdata.log import logger
from maxdata.storage import writing
from maxdata.training.run_folder import RunFolder

_STEP_LINE = (
    "completed step: {step}, seconds: {perf/step_time_seconds:.3f}, "
    "TFLOP/s/device: {perf/per_device_tflops_per_sec:.3f}, Tokens/s/device: {perf/per_device_tokens_per_sec:.3f}, "
    "total_weights: {learning/total_weights}, loss: {learning/loss:.3f}, lm_loss: {learning/lm_loss:.3f}, "
    "perplexity: {learning/perplexity:.3f}"
)
_EVAL_LINE = (
    "Completed eval after train step {step}, loss={eval/avg_loss:.3f}, perplexity={eval/avg_perplexity:.3f}, "
    "total_weights={eval/total_weights:.1f}, avg_z_loss={eval/avg_z_loss:.3f}"
)


class Sink(abc.ABC):
    @abc.abstractmethod
    def write(self, step: int, metrics: dict[str, Any]) -> None:
        """Takes the metrics of a training step or of an evaluation."""

    def flush(self) -> None:  # noqa: B027
        """Called before a checkpoint, which must not be ahead of the metrics."""

    def close(self) -> None:  # noqa: B027
        pass


def open_sinks(config: RunConfig, folder: RunFolder, steps: range) -> list[Sink]:
    paths = dict.fromkeys([folder.metrics, *([Path(config.metrics_file)] if config.metrics_file else [])])
    sinks: list[Sink] = [LogLines(), *(JsonLines(path, config.run_name, steps.start) for path in paths)]
    if config.enable_tensorboard:
        sinks.append(TensorBoard(folder.tensorboard / config.run_name, steps.start, config.log_period))
    if sys.stdout.isatty():
        sinks.append(ProgressBar(steps))
    return sinks


class LogLines(Sink):
    def write(self, step: int, metrics: dict[str, Any]) -> None:
        logger.info((_STEP_LINE if "learning/loss" in metrics else _EVAL_LINE).format_map({"step": step, **metrics}))


class JsonLines(Sink):
    def __init__(self, path: Path, run_name: str, first_step: int) -> None:
        self._path, self._run_name = path, run_name
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab", buffering=0)
            self._is_own_file = path.is_file() and not path.is_relative_to("/dev")  # Not a pipe, nor /dev/stdout.
            if self._is_own_file:
                self._file.truncate(self._bytes_before(first_step))

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        with writing(self._path):
            self._file.write(json.dumps({"step": step, **metrics, "run_name": self._run_name}).encode() + b"\n")

    def flush(self) -> None:
        if self._is_own_file:
            with writing(self._path):
                os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    def _bytes_before(self, step: int) -> int:
        """Steps after the checkpoint will run again, and a kill may have cut the last line. Reads from the end."""
        if not step or not self._path.stat().st_size:
            return 0
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            end = content.rfind(b"\n") + 1
            while end:
                start = content.rfind(b"\n", 0, end - 1) + 1
                try:
                    if json.loads(content[start:end])["step"] < step:
                        break
                except (ValueError, KeyError, TypeError):
                    pass
                end = start
            return end


class TensorBoard(Sink):
    def __init__(self, directory: Path, first_step: int, flush_period: int) -> None:
        from tensorboardX import SummaryWriter

        with writing(directory):
            # purge_step has TensorBoard drop the steps that an earlier launch wrote after its last checkpoint.
            self._writer = SummaryWriter(str(directory), purge_step=first_step)
        self._flush_period = flush_period

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            if not isinstance(value, str):
                self._writer.add_scalar(name, value, step)
        if step % self._flush_period == 0:
            self.flush()

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class ProgressBar(Sink):
    def __init__(self, steps: range) -> None:
        from rich import console, progress

        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console.Console(soft_wrap=True, highlight=False, markup=False),
            redirect_stderr=sys.stderr.isatty(),
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("compiling", total=steps.stop, completed=steps.start)
        self._bar.start()

    def write(self, step: int, metrics: dict[str, Any]) -> None:
        if "learning/loss" in metrics:
            self._bar.update(self._task, completed=step + 1, description=f"loss {metrics['learning/loss']:.3f}")

    def close(self) -> None:
        self._bar.stop()
