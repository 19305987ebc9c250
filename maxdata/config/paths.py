"""Makes the paths in a config absolute, so that the working directory matters only once."""

import functools
import glob
import os
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maxdata.config.schema import BYTE_TOKENIZER
from maxdata.config.sources import format_sources, parse_sources, read_mixture_file
from maxdata.errors import ConfigError

_OUTPUTS = ("base_output_directory", "data_cache_dir", "jax_cache_dir", "metrics_file")
_INPUTS = ("load_parameters_path", "load_full_state_path", "grain_train_mixture_config_path")


def resolve_paths(values: dict[str, Any], folder_of: Callable[[str], Path]) -> dict[str, Any]:
    """The path keys made absolute, and the sources. `folder_of(key)` is where the key was written."""
    text = {key: value for key, value in values.items() if isinstance(value, str)}

    def resolver(key: str) -> Callable[[str], str]:
        return functools.partial(_find_input, key, folder_of(key))

    resolved: dict[str, Any] = {key: _absolute(key, folder_of(key), text[key]) for key in _OUTPUTS if text.get(key)}
    resolved |= {key: resolver(key)(text[key]) for key in _INPUTS if text.get(key)}
    if not text.get("data_cache_dir") and "base_output_directory" in resolved:
        resolved["data_cache_dir"] = os.path.join(resolved["base_output_directory"], "data_cache")

    tokenizer = text.get("tokenizer_path")
    if tokenizer and tokenizer != BYTE_TOKENIZER:
        path = resolver("tokenizer_path")(tokenizer)
        resolved["tokenizer_path"] = tokenizer if _is_hub_name(tokenizer, path) else path

    for key, derived in (("grain_train_files", "train_sources"), ("grain_eval_files", "eval_sources")):
        if key in text:
            resolved[derived] = parse_sources(key, text[key], resolver(key))
            resolved[key] = format_sources(resolved[derived])
    key = "grain_train_mixture_config_path"
    if key in resolved:
        find = functools.partial(_find_input, key, Path(resolved[key]).parent)
        resolved["train_sources"] = read_mixture_file(key, resolved[key], find)
    return resolved


def _absolute(key: str, folder: Path, path: str) -> str:
    if re.match(r"[a-z][a-z0-9]+://", path):
        scheme = path.split("://")[0]
        raise ConfigError(f"{key}: maxdata cannot use {scheme}:// addresses. Give a local or mounted path.")
    path = path.replace("{stdlib}", sysconfig.get_path("stdlib"))
    return os.path.abspath(folder / os.path.expanduser(path))


def _find_input(key: str, folder: Path, path: str) -> str:
    """Looks beside the file that names the path, then in the working directory, as MaxText does."""
    candidates = [_absolute(key, base, path) for base in (folder, Path.cwd())]
    if candidates[0] != candidates[1]:
        for base, candidate in zip((folder, Path.cwd()), candidates, strict=True):
            if os.path.exists(candidate) or next(glob.iglob(path, root_dir=base, recursive=True), None):
                return candidate
    return candidates[0]


def _is_hub_name(name: str, local_path: str) -> bool:
    looks_local = os.path.exists(local_path) or ("/" in name and os.path.isdir(os.path.dirname(local_path)))
    is_file_name = re.search(r"\.(json|model|spm)$|(^|/)tokenizer\.", name)
    return not looks_local and not is_file_name and bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))
