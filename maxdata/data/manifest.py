"""The manifest: a run's record of its data, fixed at the first launch."""

import dataclasses
import hashlib
import json
from typing import Any

from maxdata.data.corpus import Corpus, SourceFiles
from maxdata.errors import DataError
from maxdata.log import logger
from maxdata.storage import Location, read_document, write_document

VERSION = 1  # Also the version of the row order.

_WAY_OUT = "Undo the change, or use a new run_name (with load_parameters_path, to keep the weights)."


def describe(corpus: Corpus) -> dict[str, Any]:
    """No absolute path and no time, so that moving or copying a corpus is no change."""
    total = sum(source.settings.weight for source in corpus.sources)
    sources = [
        {
            "name": source.settings.name,
            "weight": source.settings.weight,
            "share": round(source.settings.weight / total, 12),
            "files": [[file.name, file.size, file.format] for file in source.files],
        }
        for source in corpus.sources
    ]
    return {"settings": corpus.settings(), "sources": sources}


def digest(corpus: Corpus) -> str:
    manifest = describe(corpus)
    identity = [manifest["settings"], [[source["share"], source["files"]] for source in manifest["sources"]]]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def write_manifest(corpus: Corpus, path: Location) -> None:
    write_document(path, VERSION, describe(corpus))


def hold_to_manifest(corpus: Corpus, path: Location) -> Corpus:
    """The corpus as it was at the first launch. Raises DataError if that cannot be had any more."""
    then, now = read_document(path, VERSION), describe(corpus)
    changes = [
        f"{key} was {value} and is now {now['settings'][key]}"
        for key, value in then["settings"].items()
        if now["settings"][key] != value
    ]
    shares_then, shares_now = ([source["share"] for source in manifest["sources"]] for manifest in (then, now))
    if shares_then != shares_now:
        changes.append(f"the shares of the sources were {shares_then} and are now {shares_now}")
    else:
        held = [_hold_source(*pair, changes) for pair in zip(corpus.sources, then["sources"], strict=True)]
    if changes:
        shown = changes[:8] + ([f"and {len(changes) - 8} more"] if len(changes) > 8 else [])
        raise DataError("\n  ".join([f"The data differs from what {path} records:", *shown]) + f"\n{_WAY_OUT}")
    return dataclasses.replace(corpus, sources=held)


def _hold_source(source: SourceFiles, then: dict[str, Any], changes: list[str]) -> SourceFiles:
    found = {file.name: file for file in source.files}
    files = []
    for name, size, format in then["files"]:
        file = found.pop(name, None)
        if file is None:
            changes.append(f"{source.root}/{name} is missing")
        elif (file.size, file.format) != (size, format):
            changes.append(f"{source.root}/{name} was {size} bytes of {format} and is now {file.size} of {file.format}")
        else:
            files.append(file)
    if found and not changes:
        logger.warning(f"{len(found)} files appeared after the run began and are left out, such as {min(found)}.")
    settings = dataclasses.replace(source.settings, name=then["name"], weight=then["weight"])
    return SourceFiles(settings, source.root, files)
