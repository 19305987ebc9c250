"""The model that `load_hf_model` names: its folder, and its JSON files."""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maxdata.errors import ConfigError
from maxdata.storage import is_url
from maxdata.storage.hub_models import fetch_model_files


@dataclasses.dataclass(frozen=True)
class Pretrained:
    name: str  # An absolute folder, or a hub name, perhaps with @revision.
    token: str = dataclasses.field(default="", repr=False)

    def fetch(self, files: Sequence[str], are_large: bool = False) -> Path:
        """The folder that holds those of the files that the model has."""
        if is_url(self.name):
            raise ConfigError(f"load_hf_model takes a hub name or a folder, not {self.name}. Copy it to each host.")
        if os.path.isabs(self.name):
            if not os.path.isdir(self.name):
                raise ConfigError(f"load_hf_model: {self.name} is not a folder. Give the one that holds config.json.")
            return Path(self.name)
        try:
            return fetch_model_files(self.name, files, self.token, are_large)
        except OSError as error:
            raise ConfigError(
                f"load_hf_model={self.name} is not at {os.path.abspath(self.name)}, and cannot be had from the "
                f"Hugging Face hub: {error.strerror}\nCheck the name. A gated model needs hf_access_token or $HF_TOKEN."
            ) from None

    def pinned(self) -> "Pretrained":
        """At the commit that its revision names now."""
        folder = self.fetch(["config.json"])
        name = self.name if os.path.isabs(self.name) else f"{self.name.partition('@')[0]}@{folder.name}"
        return dataclasses.replace(self, name=name)

    def read(self, file: str) -> dict[str, Any] | None:
        """None if the model has no such file."""
        path = self.fetch([file]) / file
        try:
            document = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"load_hf_model: cannot read {path}: {error}.") from None
        if not isinstance(document, dict):
            raise ConfigError(f"load_hf_model: {path} must hold a JSON object.")
        return document

    def config(self) -> dict[str, Any]:
        document = self.read("config.json")
        if document is None and self.read("adapter_config.json"):
            raise ConfigError(f"load_hf_model: {self.name} is only an adapter. Give a model that it is merged into.")
        if document is None:
            raise ConfigError(f"load_hf_model: {self.name} has no config.json. Give a model as Transformers saves it.")
        return document
