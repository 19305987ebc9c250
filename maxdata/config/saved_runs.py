"""What a run's own config.yml adds to a later command."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from maxdata.config.layers import Setting, Settings, read_file, text_of
from maxdata.config.model_files import model_location
from maxdata.config.paths import absolute, find_input
from maxdata.config.schema import KEYS, DataConfig, ModelConfig
from maxdata.config.values import canonical
from maxdata.errors import DataError
from maxdata.storage import Location, locate

# The rest is about where the run lay and how it trained, not about its model.
_KEPT = {*ModelConfig.model_fields, *DataConfig.model_fields, "per_device_batch_size", "eval_per_device_batch_size"}
_KEPT -= {"data_cache_dir", "data_cache_max_bytes"}
_EVALUATION_KEYS = {key for key in _KEPT if "eval" in key.split("_")}


class WeightsPlace(NamedTuple):
    """Where the weights are that a command is to use."""

    path: str  # A run folder or a checkpoint. Empty if there is only `load_hf_model`, or nothing.
    is_named: bool  # The user gave a run_name.


def pinned_model(settings: Settings) -> Settings:
    """A resume keeps to the commit at which the run began."""
    is_from_hub = text_of(settings, "load_hf_model") and not os.path.isabs(model_location(settings["load_hf_model"]))
    return same_model(settings, _read(_run_folder(settings))) if is_from_hub else {}


def same_model(settings: Settings, saved: Settings) -> Settings:
    """The saved `load_hf_model`, if the given one means the same."""
    was = text_of(saved, "load_hf_model")
    is_same = text_of(settings, "load_hf_model") and model_location(settings["load_hf_model"]) in (
        was,
        was.split("@")[0],
    )
    return {"load_hf_model": saved["load_hf_model"]} if is_same else {}


def find_trained(settings: Settings) -> tuple[WeightsPlace, Settings]:
    """The run's newest weights, unless the settings name others than those from which it started."""
    folder, is_named = _run_folder(settings), bool(text_of(settings, "run_name"))
    saved, given = _read(folder), text_of(settings, "load_parameters_path")
    given = given and find_input("load_parameters_path", settings["load_parameters_path"].folder, given)
    if given and _within_runs(given) != _within_runs(text_of(saved, "load_parameters_path")):
        place = locate(given)
        above = (place, place.parent, place.parent.parent, place.parent.parent.parent)
        return WeightsPlace(given, is_named), _kept(next(filter(None, map(_read, above)), {}), settings)
    is_of_another_model = text_of(settings, "load_hf_model") and not same_model(settings, saved)
    if not _has_checkpoints(folder) or (is_of_another_model and not is_named):
        return WeightsPlace("", is_named), {}
    return WeightsPlace(str(folder), is_named), _kept(saved, settings)


def _within_runs(checkpoint: str) -> str:
    """From its run's name on, which a move leaves alone."""
    return re.sub(r".*?([^/]+(/checkpoints(/\d+(/items)?)?)?)$", r"\1", checkpoint)


def _kept(saved: Settings, settings: Settings) -> Settings:
    left_out = {key for key in _EVALUATION_KEYS & settings.keys() if not settings[key].is_shipped}
    if not canonical(text_of(saved, "use_sft")):  # Any model may be evaluated on chats.
        left_out |= {"use_sft", "sft_train_on_completion_only"}
    of_the_model = {"tokenizer_path": Setting("", "the run", Path.cwd())} if saved else {}
    return of_the_model | {key: saved[key] for key in (saved.keys() & _KEPT) - left_out}


def _run_folder(settings: Settings) -> Location:
    key = "base_output_directory"
    base = absolute(
        key, settings[key].folder if key in settings else Path.cwd(), text_of(settings, key) or KEYS[key].default
    )
    name = text_of(settings, "run_name") or os.environ.get("JOBSET_NAME") or text_of(settings, "model_name")
    return locate(base) / Path(name or "default").as_posix()


def _has_checkpoints(folder: Location) -> bool:
    try:
        checkpoints = folder / "checkpoints"
        return checkpoints.is_dir() and any(step.name.isdecimal() for step in checkpoints.iterdir())
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}. Check base_output_directory.") from None


def _read(folder: Location) -> Settings:
    """Empty unless the folder is a run that has saved something."""
    config = folder / "config.yml"
    return read_file(config, Path.cwd()) if _has_checkpoints(folder) and config.exists() else {}
