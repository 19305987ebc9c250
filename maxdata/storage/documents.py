"""JSON documents that carry a format version."""

import json
from typing import Any

from maxdata.errors import DataError
from maxdata.storage.files import Location, publish


def write_document(path: Location, version: int, document: dict[str, Any]) -> None:
    publish(path, json.dumps({"version": version, **document}).encode() + b"\n")


def read_document(path: Location, version: int) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"Cannot read {path}: {error}.\nRestore it from a copy of the run folder.") from None
    return without_version(document, version, str(path))


def without_version(document: Any, version: int, origin: str) -> dict[str, Any]:
    """The contents of a document of this or an earlier version. Its fields tell its reader which."""
    found = document.get("version") if isinstance(document, dict) else None
    if found not in range(1, version + 1):
        raise DataError(
            f"{origin} has format version {found}, but this maxdata reads up to version {version}.\n"
            "If a newer maxdata wrote it, upgrade."
        )
    return {key: value for key, value in document.items() if key != "version"}
