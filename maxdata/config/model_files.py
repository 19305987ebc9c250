"""The settings that `model_name` and `load_hf_model` stand for."""

import dataclasses
from pathlib import Path

from maxdata.config.families import settings_from_transformers
from maxdata.config.layers import SHIPPED, Setting, Settings, read_file, shown, text_of
from maxdata.config.paths import path_or_hub_name
from maxdata.config.pretrained import Pretrained
from maxdata.config.values import canonical
from maxdata.errors import ConfigError
from maxdata.log import logger


def with_model(settings: Settings, explicit: Settings) -> Settings:
    """The model beats the user's YAML, and overrides may not differ from it, unless that is asked for."""
    name, model = text_of(settings, "model_name") or "default", {}
    if name != "default":
        model, named_by = _shipped_model(name), f"model_name={name}"
    if text_of(settings, "load_hf_model"):
        given = settings["load_hf_model"]
        pretrained = Pretrained(model_location(given), text_of(settings, "hf_access_token")).pinned()
        shipped, model, named_by = model, _pretrained_model(pretrained), f"load_hf_model={given.raw}"
        if differing := [key for key in shipped if canonical(shipped[key].raw) != canonical(model[key].raw)]:
            logger.warning(f"{named_by} wins over model_name={name}, which has another {', '.join(differing)}.")
        settings = settings | {"load_hf_model": dataclasses.replace(given, raw=pretrained.name)}
        if settings["tokenizer_path"].is_shipped or not text_of(settings, "tokenizer_path"):
            settings["tokenizer_path"] = settings["load_hf_model"]
    may_differ = canonical(text_of(settings, "override_model_config"))
    for key in sorted(model.keys() & settings.keys()):
        if settings[key].is_shipped or canonical(settings[key].raw) == canonical(model[key].raw):
            continue
        conflict = f"{shown(key, settings[key])} disagrees with {named_by}, which has {model[key].raw}."
        if may_differ:
            del model[key]
        elif key in explicit:
            raise ConfigError(f"{conflict} Add override_model_config=true if you mean it.")
        else:
            logger.warning(f"{conflict} The model wins, unless override_model_config=true.")
    return settings | model


def model_location(setting: Setting) -> str:
    return path_or_hub_name("load_hf_model", setting.folder, str(setting.raw))


def _shipped_model(name: str) -> Settings:
    files = {file.stem: file for file in (SHIPPED / "models").glob("*.yml")}
    if name not in files:
        raise ConfigError(
            f"model_name={name} is not a model that maxdata has. Choose one of {', '.join(sorted(files))}, "
            "or leave it out and give the shape with base_emb_dim and the like."
        )
    return read_file(files[name], Path.cwd())


def _pretrained_model(pretrained: Pretrained) -> Settings:
    origin = f"config.json of {pretrained.name}"
    return {
        key: Setting(list(value) if isinstance(value, tuple) else str(value), origin, Path.cwd())
        for key, value in settings_from_transformers(pretrained.config(), f"The {origin}").items()
    }
