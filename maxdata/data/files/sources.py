"""Decides which files a source of a run has."""

import dataclasses
from collections.abc import Sequence

from maxdata.config import DataConfig, SourceConfig
from maxdata.data.files import hub
from maxdata.data.files.listing import list_files
from maxdata.data.formats import File
from maxdata.errors import DataError
from maxdata.storage import join

Recorded = Sequence[Sequence[File]]  # For each source in a run's manifest, its files, without their stamps.


def find_files(
    config: DataConfig,
    role: str,
    own_folders: tuple[str, ...],
    revisions: dict[str, str],
    recorded: Recorded,
    source: SourceConfig,
) -> tuple[str, list[File]]:
    key = f"grain_{role}_files" if config.dataset_type == "grain" else f"hf_path and hf_{role}_files"
    key = f"the files of source {source.name}" if source.name in [given.name for given in config.sources] else key
    pinned = dataclasses.replace(source, files=hub.pin(source.files, revisions))
    try:
        root, files = list_files(pinned, own_folders, config.data_split_bytes)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}. Check {key}.") from None
    if not files:
        raise DataError(f"No file matches {source.files}\nSet {key} to a file, a folder or a glob.")
    if not any(file.size for file in files):
        raise DataError(
            f"{source.files} has nothing to train on: {join(root, files[0].name)} has 0 bytes, and no file has more.\n"
            "Check the files, or leave this source out."
        )
    return root, files
