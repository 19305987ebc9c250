"""Deletes the checkpoints that nothing needs any more, and what a killed job left half written."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path

from maxdata.errors import DataError, is_outage
from maxdata.log import logger
from maxdata.run.checkpoints.paths import complete_in, is_unfinished
from maxdata.run.folder import OWN_NAMES, RunFolder
from maxdata.run.progress import Progress
from maxdata.storage import Location, locate, publish, remove_tree, writing
from maxdata.storage.checkpoint_names import COMMIT_FILE, unfinished_mark

_OWN_ENTRIES = {"items", "progress", "_CHECKPOINT_METADATA", COMMIT_FILE}
_TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"


class Retention:
    def __init__(self, folder: RunFolder, output_folder: Location, count: int) -> None:
        self._folder, self._output_folder, self._count = folder, output_folder, count
        self._reported: set[Location] = set()

    def apply(self, spared_steps: Collection[int | None]) -> None:
        """Call this only when the newest checkpoint is durable and known to be usable."""
        older = complete_in(self._folder.checkpoints)[self._count :]
        older = [checkpoint for checkpoint in older if int(checkpoint.name) not in spared_steps]
        users = dict(self._users()) if older else {}
        for checkpoint in older:
            reason = f"{users[checkpoint.name]} needs it" if checkpoint.name in users else _why_not_ours(checkpoint)
            if not reason:
                _delete(checkpoint)
            elif checkpoint not in self._reported:
                logger.info(f"Keeping {checkpoint}, because {reason}.")
                self._reported.add(checkpoint)

    def _users(self) -> Iterator[tuple[str, Location]]:
        """The steps of this run that others need. Runs are matched by name, since their folder may have moved."""
        depth = len(Path(str(self._folder.path).removeprefix(str(self._output_folder))).parts)
        for other in _runs_in(self._output_folder, depth):
            needed = []
            with _passing_over_the_unreadable():
                needed = _needed_by(other) if other.path != self._folder.path else []
            for checkpoint in map(locate, needed):
                if checkpoint.parent.parent.name == self._folder.path.name:
                    yield checkpoint.name, other.path


def clear_unfinished(checkpoints: Location) -> None:
    with writing(checkpoints):
        entries: list[Location] = list(checkpoints.iterdir()) if checkpoints.is_dir() else []
        for entry in entries:
            step, suffix, _ = entry.name.partition(_TEMPORARY_SUFFIX)
            if step.isdecimal() and suffix:
                remove_tree(entry)
            elif step.isdecimal() and is_unfinished(entry) and not _why_not_ours(entry):
                _delete(entry)


def _needed_by(run: RunFolder) -> list[str]:
    """A run needs its origin until it has saved. With LoRA, it needs the frozen weights for ever."""
    frozen = None
    with _passing_over_the_unreadable():
        newest = next(iter(complete_in(run.checkpoints)), None)
        if newest and not (frozen := Progress.read(newest).frozen):
            return []
    return [path for path in (run.read_origin(), frozen and frozen.checkpoint) if path]


def _runs_in(folder: Location, depth: int, passed_over: Collection[str] = ("data_cache",)) -> Iterator[RunFolder]:
    """A run may lie inside another, as `trunk/cooled` does."""
    for child in folder.glob("*/") if isinstance(folder, Path) else folder.iterdir():
        if child.name not in passed_over and not child.name.startswith("."):
            with _passing_over_the_unreadable():
                if is_run := RunFolder(child).is_run():
                    yield RunFolder(child)
                if depth > 1:
                    yield from _runs_in(child, depth - 1, OWN_NAMES if is_run else ())


@contextlib.contextmanager
def _passing_over_the_unreadable() -> Iterator[None]:
    """Such as another user's run. An outage must not look as if nothing were needed."""
    try:
        yield
    except DataError as error:
        if is_outage(error):
            raise


def _why_not_ours(checkpoint: Location) -> str | None:
    if isinstance(checkpoint, Path) and checkpoint.is_symlink():
        return "it is a link"
    names = {entry.name.partition(_TEMPORARY_SUFFIX)[0] for entry in checkpoint.iterdir()} - {""}
    return f"maxdata did not write its {min(names - _OWN_ENTRIES)}" if names - _OWN_ENTRIES else None


def _delete(checkpoint: Location) -> None:
    """The mark tells a deletion that was cut short from damage."""
    publish(unfinished_mark(checkpoint), b"")
    with writing(checkpoint):
        (checkpoint / COMMIT_FILE).unlink(missing_ok=True)
        remove_tree(checkpoint)
        unfinished_mark(checkpoint).unlink(missing_ok=True)
