"""Finds the tokenizer that `tokenizer_path` names, and tells its kind by content."""

import contextlib
import errno
import os
from pathlib import Path

from maxdata.config import DataConfig
from maxdata.config.schema import BYTE_TOKENIZER
from maxdata.data.tokenizers.base import ByteTokenizer, Tokenizer
from maxdata.errors import ConfigError
from maxdata.log import logger
from maxdata.storage import Location, is_url, locate

__all__ = ["Tokenizer", "load_tokenizer"]

_MODEL_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
_SETTINGS_FILES = ("special_tokens_map.json", "tokenizer_config.json")
# A web server answers for a folder with a page, with nothing, or with a refusal, which may also mean "no such file".
_FOLDER_ERRNOS = (errno.EISDIR, errno.ENOTSUP, errno.ENOENT, errno.EACCES)
_CHOICES = f"Set tokenizer_path to a SentencePiece file, a tokenizer.json, a folder, a hub name or {BYTE_TOKENIZER}."


def load_tokenizer(config: DataConfig) -> Tokenizer:
    name = config.tokenizer_path
    if not name:
        raise ConfigError(f"tokenizer_path is empty. {_CHOICES}")
    if name == BYTE_TOKENIZER:
        return ByteTokenizer(BYTE_TOKENIZER.encode())
    path = locate(name) if os.path.isabs(name) or is_url(name) else _download(name, config.hf_access_token)
    try:
        path, content = _read_model(path)
        content = content.removeprefix(b"\xef\xbb\xbf")
        is_json = content.lstrip()[:1] == b"{"
        settings = _read_settings(path.parent) if is_json else []
    except OSError as error:
        raise ConfigError(
            f"Cannot read the tokenizer {error.filename or path}: {error.strerror}.\n{_CHOICES}"
        ) from None
    try:
        if is_json:
            from maxdata.data.tokenizers.huggingface import HuggingFaceTokenizer

            return HuggingFaceTokenizer(content, *settings)
        from maxdata.data.tokenizers.sentencepiece_model import SentencePieceTokenizer

        if not content:
            raise ValueError("the file is empty")
        return SentencePieceTokenizer(content)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise ConfigError(
            f"{path} is neither a SentencePiece model nor a tokenizer.json ({type(error).__name__}: {error}).\n"
            f"{_CHOICES}"
        ) from None


def _read_model(path: Location) -> tuple[Location, bytes]:
    if isinstance(path, Path):
        if path.is_dir():
            path = next((path / file for file in _MODEL_FILES if (path / file).exists()), path / _MODEL_FILES[0])
        return path, path.read_bytes()
    try:
        path.describe()
    except OSError as error:
        if error.errno not in _FOLDER_ERRNOS:
            raise
        for file in _MODEL_FILES:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                return path / file, (path / file).read_bytes()
        if error.errno == errno.EISDIR:
            raise OSError(errno.ENOENT, f"it has none of {', '.join(_MODEL_FILES)}") from None
    return path, path.read_bytes()


def _read_settings(folder: Location) -> list[bytes]:
    contents = []
    for file in _SETTINGS_FILES:
        try:
            contents.append((folder / file).read_bytes())
        except FileNotFoundError:
            continue
        except PermissionError:
            if isinstance(folder, Path):
                raise
            # A signed address opens one file only.
            logger.warning(f"Access to {folder / file} is denied, so BOS and EOS are chosen without it.")
    return contents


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
