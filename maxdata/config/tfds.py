"""MaxText's TFDS keys as globs over the files that TFDS has prepared."""

import dataclasses
import re

from maxdata.config.layers import Setting, Settings, text_of
from maxdata.config.values import canonical
from maxdata.errors import ConfigError

_DEFAULT_NAME = "c4/en:3.1.0"


def with_tfds_files(settings: Settings) -> Settings:
    """Turns `dataset_type=tfds` into `grain`, with the files of the named splits."""
    if text_of(settings, "dataset_type") != "tfds":
        return settings
    settings = settings | {"dataset_type": dataclasses.replace(settings["dataset_type"], raw="grain")}
    if not text_of(settings, "dataset_path"):
        if _is_given(settings, "grain_train_files") or _is_given(settings, "sources"):
            return settings
        raise ConfigError("dataset_type=tfds needs dataset_path, the folder in which TFDS has prepared dataset_name.")
    name = text_of(settings, "dataset_name") or _DEFAULT_NAME
    splits = {"grain_train_files": (name, text_of(settings, "train_split") or "train")}
    interval = canonical(text_of(settings, "eval_interval"))
    if _is_given(settings, "eval_split") or (isinstance(interval, float) and interval > 0):
        split = text_of(settings, "eval_split") or "validation"
        splits["grain_eval_files"] = (text_of(settings, "eval_dataset_name") or name, split)
    folder = settings["dataset_path"]
    for key, (name, split) in splits.items():
        if not _is_given(settings, key) or settings[key].rank < folder.rank:
            settings[key] = _files(folder, name, split)
            settings.pop("grain_file_type", None)  # MaxText's base.yml sets it, for its other pipeline.
    return settings


def _is_given(settings: Settings, key: str) -> bool:
    return key in settings and not settings[key].is_shipped and bool(canonical(settings[key].raw))


def _files(folder: Setting, name: str, split: str) -> Setting:
    parts = re.fullmatch(r"([\w./-]+):(\d+\.\d+\.\d+)", name)
    if not parts:
        raise ConfigError(f"The TFDS dataset {name} needs its exact version, as in {_DEFAULT_NAME}.")
    if not re.fullmatch(r"[\w.-]+", split) or split == "all":
        raise ConfigError(
            f"The TFDS split {split} is not one whole split, and maxdata reads files whole.\n"
            "Name one split, or name some of its shards in grain_train_files. held_out_fraction sets a share aside."
        )
    dataset = parts[1].partition("/")[0]
    pattern = f"{str(folder.raw).rstrip('/')}/{parts[1]}/{parts[2]}/{dataset}-{split}.*record*"
    return dataclasses.replace(folder, raw=pattern)
