"""Finds the shards of MDS folders, and holds them against each folder's index.json."""

import dataclasses
import hashlib
import posixpath
import re
from typing import Any

import orjson

from maxdata.data.formats.base import File
from maxdata.data.formats.companions import find, for_each, unmatched_name
from maxdata.errors import DataError
from maxdata.log import logger
from maxdata.storage import Entry, is_url, join, open_file

_SHARD_NAME = re.compile(r"(.*\.mds)(\.(?:zstd|gz|bz2|br|snappy))?", re.IGNORECASE)
# A shard's stamp ends with what the index says of it: its size when decompressed, and perhaps a hash as it is stored.
STAMP_END = re.compile(r" raw=(?P<raw_bytes>\d+)(?: (?P<algorithm>\w+)=(?P<digest>\w+))?$")

HASHED = "mds-hashed"
_INDEX = "index.json"
_INDEX_START = re.compile(rb'\s*\{\s*("version"\s*:\s*\d+\s*,\s*)?"shards"\s*:')
_HASHES = hashlib.algorithms_guaranteed - {"shake_128", "shake_256"}


@dataclasses.dataclass(frozen=True)
class _Copy:
    """A shard's raw or compressed file, as an index describes it."""

    name: str
    size: int
    stamp_end: str
    is_compressed: bool
    index: str


# By the raw file's name. The compressed copy comes first, because Streaming adds and evicts raw ones beside it.
_Shards = dict[str, list[_Copy]]


def claim_shards(root: str, pattern: str, entries: dict[str, Entry]) -> list[File]:
    """An index that is matched stands for all its shards. Shards that are matched without it stand for themselves."""
    if is_url(root) and (folder := unmatched_name(root, pattern, entries)):
        index = find(root, f"{folder}/{_INDEX}", entries, is_guess=True)
        entries = {index.name: index} if index else {}
    matched = {name: match[1] for name in entries if (match := _SHARD_NAME.fullmatch(name))}
    folders = {posixpath.dirname(name) for name in matched}

    def read_index(name: str) -> _Shards | None:
        entry = find(root, name, entries, is_guess=True)
        return _read_index(root, entry, posixpath.dirname(name) in folders) if entry else None

    names = {name for name in entries if name.rpartition("/")[2] == _INDEX}
    ordered = sorted(names | {posixpath.join(folder, _INDEX) for folder in folders})
    read = zip(ordered, for_each(root, read_index, ordered), strict=True)
    indexes = {name: shards for name, shards in read if shards is not None}
    known = {raw: copies for shards in indexes.values() for raw, copies in shards.items()}
    wanted = {raw for name in names & indexes.keys() for raw in indexes[name]}

    unindexed = {}
    for name, raw in sorted(matched.items()):
        index_name = posixpath.join(posixpath.dirname(name), _INDEX)
        if raw in known:
            wanted.add(raw)
        elif index_name in names and index_name in indexes:
            logger.warning(f"{join(root, name)} is left out, because {join(root, index_name)} does not list it.")
        else:
            unindexed[raw] = File(name, entries[name].size, entries[name].stamp, "mds", name != raw)
    files = for_each(root, lambda raw: _stored_copy(root, known[raw], entries), sorted(wanted))
    for name in [*matched, *indexes, *(copy.name for raw in wanted for copy in known[raw])]:
        entries.pop(name, None)
    return [*files, *unindexed.values()]


def _read_index(root: str, entry: Entry, lies_beside_shards: bool) -> _Shards | None:
    """None for some other index.json."""
    path = join(root, entry.name)
    with open_file(path, entry.size, entry.stamp) as file:
        head = file.read(256)
        if not lies_beside_shards and not _INDEX_START.match(head):
            return None
        content = head + file.read()
    try:
        index = orjson.loads(content)
        if index["version"] != 2:
            raise ValueError(f"its version is {index['version']!r:.20}, not 2")
        shards = [_copies(entry.name, shard) for shard in index["shards"]]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path} is damaged, or not an MDS index: {cause}. Copy or write it again.") from None
    return {copies[-1].name: copies for copies in shards}


def _copies(index: str, shard: dict[str, Any]) -> list[_Copy]:
    if shard["format"] != "mds":
        raise ValueError(f"it lists {shard['format']!r:.20} shards")
    copies = []
    for key in ("zip_data", "raw_data") if shard.get("zip_data") else ("raw_data",):
        name, hashes = posixpath.normpath(shard[key]["basename"]), shard[key].get("hashes") or {}
        if re.search(r"^/|^\.\.|\0", name) or is_url(name):
            raise ValueError(f"its shard {name!r:.100} does not lie in its folder")
        hashed = "".join(f" {algorithm}={hashes[algorithm]}" for algorithm in sorted(_HASHES & hashes.keys())[:1])
        stamp_end = f" raw={shard['raw_data']['bytes']}{hashed}"
        if not STAMP_END.match(stamp_end):
            raise ValueError(f"the size or hash of {name!r:.100} is not one")
        name = posixpath.join(posixpath.dirname(index), name)
        copies.append(_Copy(name, shard[key]["bytes"], stamp_end, key == "zip_data", index))
    return copies


def _stored_copy(root: str, copies: list[_Copy], entries: dict[str, Entry]) -> File:
    index = join(root, copies[0].index)
    for copy in sorted(copies, key=lambda copy: copy.name not in entries):
        if entry := find(root, copy.name, entries, is_guess=len(copies) > 1):
            if entry.size != copy.size:
                raise DataError(
                    f"{join(root, copy.name)} is damaged: it has {entry.size} bytes, "
                    f"but {index} says {copy.size!r:.20}. Copy it again."
                )
            format = HASHED if copy.stamp_end.count("=") > 1 and not copy.is_compressed else "mds"
            return File(copy.name, entry.size, entry.stamp + copy.stamp_end, format, copy.is_compressed)
    raise DataError(
        f"{join(root, copies[0].name)} is missing or out of reach, though {index} lists it.\n"
        "Copy it there, or name the shards that you have with a glob such as *.mds*."
    )
