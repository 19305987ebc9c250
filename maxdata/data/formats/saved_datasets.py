"""Finds the shards in a folder that Hugging Face `datasets` wrote with `save_to_disk`."""

import dataclasses
import json
import posixpath
import re
from typing import Any

from maxdata.errors import DataError
from maxdata.log import logger
from maxdata.storage import Entry, describe, join, locate

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"
_OWN_FILES = re.compile(r"state\.json|dataset_info\.json|cache-.*\.arrow")
_MAX_JSON_BYTES = 2**24


def claim_shards(root: str, entries: dict[str, Entry]) -> list[Entry]:
    """Takes all files of such folders out of `entries`."""
    for name in [name for name in entries if name.rpartition("/")[2] == _SPLITS]:
        if name in entries:  # It may have lain in a split that is left out.
            _keep_train_split(root, name, entries)
    shards = []
    for name in [name for name in entries if name.rpartition("/")[2] == _STATE]:
        shards += _claim_folder(root, name, entries)
    return shards


def _keep_train_split(root: str, name: str, entries: dict[str, Entry]) -> None:
    folder = name.removesuffix(_SPLITS)
    place = join(root, folder).rstrip("/")
    splits = _read_field(root, entries.pop(name), "splits")
    if not isinstance(splits, list):
        raise DataError(f"{join(root, name)} is damaged: it lists no splits. Save or copy the dataset again.")
    others = ", ".join(str(split) for split in splits if split != "train")
    if "train" not in splits:
        raise DataError(f"{place} has no train split, only {others or 'none'}. Name one's folder, in {place}/.")
    if f"{folder}train/{_STATE}" not in entries:
        raise DataError(f"{place}/train/{_STATE} is missing. Name the dataset's folder, or copy all of it again.")
    if others:
        logger.warning(f"Of {place}, only the train split is read. For another ({others}), name its own folder.")
    left_out = tuple(f"{folder}{split}/" for split in splits if split != "train")
    for other in [other for other in entries if other.startswith(left_out)]:
        del entries[other]


def _claim_folder(root: str, state: str, entries: dict[str, Entry]) -> list[Entry]:
    folder = state.removesuffix(_STATE)
    listed = _read_field(root, entries[state], "_data_files")
    if listed is None and folder + _INFO not in entries:
        return []  # Some other file of that name.
    try:
        names = dict.fromkeys(folder + shard["filename"] for shard in listed)
    except (TypeError, KeyError):
        raise DataError(
            f"{join(root, state)} is damaged: it lists no shards. Save or copy the dataset again."
        ) from None
    shards = [entries.pop(name) if name in entries else _describe_shard(root, state, name) for name in names]
    for name in [name for name in entries if posixpath.dirname(name) == posixpath.dirname(state)]:
        del entries[name]
        if not _OWN_FILES.fullmatch(posixpath.basename(name)):
            logger.warning(f"{join(root, name)} is left out, because {_STATE} does not list it.")
    return shards


def _describe_shard(root: str, state: str, name: str) -> Entry:
    try:
        return dataclasses.replace(describe(join(root, name)), name=name)
    except (FileNotFoundError, ValueError):
        raise DataError(f"{join(root, state)} lists {name}, which is missing. Copy the dataset again.") from None


def _read_field(root: str, entry: Entry, field: str) -> Any:
    if entry.size > _MAX_JSON_BYTES:
        return None
    content = locate(join(root, entry.name)).read_bytes()
    try:
        return json.loads(content)[field]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
