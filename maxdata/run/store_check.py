"""Finds out at the start whether a run can keep its files in the object store that it was given."""

import uuid

from maxdata.config import Config
from maxdata.errors import ConfigError
from maxdata.run.checkpoints.paths import can_hold_checkpoints
from maxdata.storage import RemotePath, locate
from maxdata.storage.access import origin_of


def check_store(config: Config) -> None:
    """Each host calls this, since each has credentials of its own."""
    check_checkpoint_place(config)
    places = {"base_output_directory": config.run.directory, "metrics_file": locate(config.run.metrics_file).parent}
    for key, place in places.items():
        if isinstance(place, RemotePath):
            _try_writing(key, place)


def check_checkpoint_place(config: Config) -> None:
    folder = config.run.directory
    if config.checkpoint.enable_checkpointing and not can_hold_checkpoints(folder):
        raise ConfigError(
            f"base_output_directory: Orbax writes checkpoints to a disk or to gs://, not to {folder}.\n"
            "Use one of those, or set enable_checkpointing=false. The data and data_cache_dir can stay where they are."
        )


def _try_writing(key: str, folder: RemotePath) -> None:
    probe = folder / f".{uuid.uuid4().hex}.probe"
    try:
        probe.write_bytes(b"probe")
        probe.unlink(missing_ok=True)
    except FileNotFoundError:
        raise ConfigError(
            f"{key}: the bucket {origin_of(folder.url)} does not exist.\nCorrect the name, or create the bucket."
        ) from None
    except PermissionError as error:
        raise ConfigError(
            f"{key}: cannot write in {folder}: {error.strerror}.\n"
            "Log in on every host with an account that may list, read, create and delete objects there."
        ) from None
    except OSError as error:
        raise ConfigError(
            f"{key}: cannot write in {folder}: {error.strerror}.\nCheck the address and the network."
        ) from None
