"""Finds complete checkpoints, without importing Orbax."""

from maxdata.errors import ConfigError
from maxdata.storage import Location, locate


def find_checkpoint(key: str, given: str) -> Location:
    """Takes a step's folder or its `items`, or a run or `checkpoints` folder for the newest step."""
    path = locate(given)
    for step in (
        path,
        path.parent if path.name == "items" else None,
        newest_in(path),
        newest_in(path / "checkpoints"),
    ):
        if step and (step / "progress").is_dir():
            return step
    raise ConfigError(f"{key}: there is no maxdata checkpoint at {path}.\nGive a path like RUN/checkpoints/100/items.")


def newest_in(folder: Location) -> Location | None:
    """Orbax gives a step's folder its bare number only when the save is complete."""
    steps = [step.name for step in folder.iterdir() if step.name.isdecimal()] if folder.is_dir() else []
    return folder / max(steps, key=int) if steps else None
