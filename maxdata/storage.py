"""Files that appear whole or not at all, and JSON documents that carry a format version."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maxdata.errors import DataError

_ATTEMPTS = 20


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Tells a full or read-only disk as a mistake that names the place."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "Make room there, or point base_output_directory and data_cache_dir at writable folders."
        ) from None


def publish(path: Path, content: bytes, durable: bool = True, overwrite: bool = True) -> None:
    """Writes atomically. Several processes may publish the same path at once."""
    with writing(path):
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(FileNotFoundError, FileExistsError):  # Someone is deleting the folder.
                return _publish_once(path, content, durable, overwrite)
        _publish_once(path, content, durable, overwrite)


def _publish_once(path: Path, content: bytes, durable: bool, overwrite: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if not overwrite:
            with contextlib.suppress(OSError):  # It is there already, or this file system has no links.
                os.link(partial, path)
        if overwrite or not path.exists():
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_document(path: Path, version: int, document: dict[str, Any]) -> None:
    publish(path, json.dumps({"version": version, **document}).encode() + b"\n")


def read_document(path: Path, version: int) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}.\nRestore it from a copy of the run folder.") from None
    return without_version(document, version, str(path))


def without_version(document: Any, version: int, origin: str) -> dict[str, Any]:
    """The document's contents, after a check that this release can read them."""
    found = document.get("version") if isinstance(document, dict) else None
    if found != version:
        raise DataError(
            f"{origin} has format version {found}, but this maxdata reads version {version}.\n"
            "If a newer maxdata wrote it, upgrade."
        )
    return {key: value for key, value in document.items() if key != "version"}
