"""Finds the tokenizer that `tokenizer_path` names, and tells its kind by content."""

import os
from pathlib import Path

from maxdata.config import DataConfig
from maxdata.config.schema import BYTE_TOKENIZER
from maxdata.data.tokenizers.base import ByteTokenizer, Tokenizer
from maxdata.errors import ConfigError

__all__ = ["Tokenizer", "load_tokenizer"]

_MODEL_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
_CHOICES = f"Set tokenizer_path to a SentencePiece file, a tokenizer.json, a folder, a hub name or {BYTE_TOKENIZER}."


def load_tokenizer(config: DataConfig) -> Tokenizer:
    name = config.tokenizer_path
    if not name:
        raise ConfigError(f"tokenizer_path is empty. {_CHOICES}")
    if name == BYTE_TOKENIZER:
        return ByteTokenizer(BYTE_TOKENIZER.encode())
    path = Path(name) if os.path.isabs(name) else _download(name, config.hf_access_token)
    if path.is_dir():
        path = next((path / file for file in _MODEL_FILES if (path / file).exists()), path / _MODEL_FILES[0])
    try:
        content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise ConfigError(f"Cannot read the tokenizer {path}: {error.strerror}.\n{_CHOICES}") from None
    try:
        if content.lstrip()[:1] == b"{":
            from maxdata.data.tokenizers.huggingface import HuggingFaceTokenizer

            settings = [path.with_name(file) for file in _SETTINGS_FILES]
            return HuggingFaceTokenizer(content, *(file.read_bytes() for file in settings if file.exists()))
        from maxdata.data.tokenizers.sentencepiece_model import SentencePieceTokenizer

        if not content:
            raise ValueError("the file is empty")
        return SentencePieceTokenizer(content)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(
            f"{path} is neither a SentencePiece model nor a tokenizer.json ({type(error).__name__}: {error}).\n"
            f"{_CHOICES}"
        ) from None


def _download(name: str, token: str) -> Path:
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    def fetch(file: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(name, file, token=token or None))
        except RemoteEntryNotFoundError:
            return None

    try:
        model = next(filter(None, map(fetch, _MODEL_FILES)), None)
        if model is None:
            raise FileNotFoundError(f"it has none of {', '.join(_MODEL_FILES)}")
    except Exception as error:
        raise ConfigError(
            f"tokenizer_path={name} is not at {os.path.abspath(name)}, and cannot be had from the Hugging Face hub: "
            f"{str(error).strip().splitlines()[0]}\n{_CHOICES}"
        ) from None
    for file in _SETTINGS_FILES:
        try:
            fetch(file)
        except FileNotFoundError:  # Offline, and not among the files fetched earlier.
            continue
    return model
