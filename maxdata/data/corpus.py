"""Everything that decides a stream's rows: files, recipe and settings. It can be sent to a worker."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal

from maxdata.config import DataConfig, SourceConfig
from maxdata.config.schema import BYTE_TOKENIZER
from maxdata.data import blocks
from maxdata.data.formats import File
from maxdata.data.listing import list_files
from maxdata.data.recipe import Recipe
from maxdata.data.tokenizers import Tokenizer, load_tokenizer
from maxdata.errors import ConfigError, DataError
from maxdata.log import logger
from maxdata.storage import Location, locate

Role = Literal["train", "eval"]

_ORDER_KEYS = (
    "max_target_length",
    "packing",
    "grain_packing_type",
    "max_segments_per_seq",
    "use_truncation",
    "enable_data_shuffling",
    "data_shuffle_seed",
    "shuffle_window_tokens",
    "data_split_bytes",
)


@dataclasses.dataclass(frozen=True)
class SourceFiles:
    settings: SourceConfig
    root: str
    files: Sequence[File]


@dataclasses.dataclass(frozen=True)
class Corpus:
    config: DataConfig
    recipe: Recipe
    sources: Sequence[SourceFiles]
    ledger_directory: Location | None = None  # A run's own. Without one, ledgers live in the cache.

    def settings(self) -> dict[str, Any]:
        return self.recipe.identity() | {key: getattr(self.config, key) for key in _ORDER_KEYS}

    def ledger_of(self, source: int) -> Location:
        if self.ledger_directory:
            return self.ledger_directory / str(source)
        # Unlike a run's ledger, one in the cache must not outlive an edit or a change in what counts as an error.
        files = self.sources[source].files
        identity = [
            [blocks.VERSION, self.settings(), self.config.on_bad_record, self.config.max_bad_record_fraction],
            [self.sources[source].root, *((file.name, file.size, file.stamp, file.format) for file in files)],
        ]
        return (
            locate(self.config.data_cache_dir) / "ledgers" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        )


def open_corpus(config: DataConfig, role: Role = "train", output_directory: str | None = None) -> Corpus:
    """Lists the files and loads the tokenizer. Nothing under `output_directory` counts as data."""
    if config.dataset_type == "synthetic":
        raise ConfigError("dataset_type=synthetic has no files or documents. Use dataset_type=grain.")
    sources: Sequence[SourceConfig] = [source for source in config.train_sources if source.weight]
    if role == "eval":
        sources = [dataclasses.replace(source, weight=1.0) for source in config.eval_sources if source.weight]
        # Each example once, in an order that no training setting changes.
        config = config.model_copy(update={"num_epoch": 1, "enable_data_shuffling": False})
    own_folders = (config.data_cache_dir, *filter(None, [output_directory]))
    listed = [_find_files(source, role, own_folders, config.grain_file_type) for source in sources]
    return Corpus(config, _recipe(config, role), listed)


def vocab_size_of(config: DataConfig, tokenizer: Tokenizer | None = None) -> int:
    if config.vocab_size:
        return config.vocab_size
    if config.dataset_type == "grain" and not config.tokenize_train_data and config.tokenizer_path == BYTE_TOKENIZER:
        raise ConfigError("With tokenize_train_data=false, set vocab_size, or the tokenizer_path that made the ids.")
    return (tokenizer or load_tokenizer(config)).vocab_size


def _find_files(source: SourceConfig, role: Role, own_folders: tuple[str, ...], file_type: str) -> SourceFiles:
    try:
        root, files = list_files(dataclasses.replace(source, format=file_type), own_folders, 2**21)
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}. Check grain_{role}_files.") from None
    if not files:
        raise DataError(f"No file matches {source.files}\nSet grain_{role}_files to a file, a folder or a glob.")
    return SourceFiles(source, root, files)


def _recipe(config: DataConfig, role: Role) -> Recipe:
    columns, tokenize = config.train_data_columns, config.tokenize_train_data
    if role == "eval":
        columns = config.eval_data_columns or columns
        tokenize = tokenize if config.tokenize_eval_data is None else config.tokenize_eval_data
    if not tokenize:
        size_is_known = config.vocab_size or config.tokenizer_path not in ("", BYTE_TOKENIZER)
        return Recipe(role, columns, None, vocab_size=vocab_size_of(config) if size_is_known else None)

    tokenizer = load_tokenizer(config)
    if config.vocab_size and config.vocab_size < tokenizer.vocab_size:
        raise ConfigError(
            f"vocab_size={config.vocab_size} is too small for the {tokenizer.vocab_size} ids of "
            f"{config.tokenizer_path}. Raise it, or leave it unset."
        )
    if config.tokenizer_path == BYTE_TOKENIZER and (config.vocab_size or 0) > 2 * tokenizer.vocab_size:
        logger.warning(f"vocab_size is {config.vocab_size}, but text is read as bytes. Did you forget tokenizer_path?")

    def mark(key: str, wanted: bool, token: int | None) -> tuple[int, ...]:
        if wanted and token is None and role == "train":
            logger.warning(f"{key} is on, but {config.tokenizer_path} has no such token, so none is added.")
        return (token,) if wanted and token is not None else ()

    before, after = mark("add_bos", config.add_bos, tokenizer.bos_id), mark("add_eos", config.add_eos, tokenizer.eos_id)
    return Recipe(role, columns, tokenizer, before, after)
