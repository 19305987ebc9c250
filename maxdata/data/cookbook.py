"""Makes each source's recipe from its settings. The tokenizer is loaded once, and only if it is needed."""

import dataclasses
import functools
from collections.abc import Sequence

from maxdata.config import DataConfig, SourceConfig
from maxdata.config.schema import BYTE_TOKENIZER
from maxdata.data import plugins
from maxdata.data.chat.records import ChatExtractor
from maxdata.data.chat.template import ChatTemplate, load_chat_template
from maxdata.data.extraction import Extractor
from maxdata.data.formats import File, ReadOptions
from maxdata.data.formats.chat_fields import SHAPES, TEXT
from maxdata.data.recipe import Recipe
from maxdata.data.tokenizers import Tokenizer, load_tokenizer
from maxdata.errors import ConfigError
from maxdata.log import logger

_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\f": "\f", "\\0": "\0", "\r\n": "\n"}


class Cookbook:
    def __init__(self, config: DataConfig, role: str = "train") -> None:
        self._config, self._role = config, role

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._config)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate:
        return load_chat_template(self._config, self.tokenizer)

    def vocab_size(self) -> int:
        config = self._config
        if config.vocab_size:
            return config.vocab_size
        tokenizes = (config.tokenize_train_data if s.tokenize is None else s.tokenize for s in config.train_sources)
        if config.dataset_type != "synthetic" and not any(tokenizes) and config.tokenizer_path == BYTE_TOKENIZER:
            raise ConfigError(
                "With tokenize_train_data=false, set vocab_size, or the tokenizer_path that made the ids."
            )
        return self.tokenizer.vocab_size

    def recipe(self, source: SourceConfig, files: Sequence[File], is_retired: bool = False) -> Recipe:
        """`source` has all its settings filled in."""
        columns, wants_ids = source.columns or (), not source.tokenize
        transform = plugins.find_transform(source.transform, not is_retired) if source.transform else None
        delimiter = source.text_delimiter or ""
        for written, meant in _ESCAPES.items():
            delimiter = delimiter.replace(written, meant)
        key = "the source's columns" if self._config.sources and self._role == "train" else f"{self._role}_data_columns"
        use_sft = self._config.use_sft and not wants_ids
        if use_sft and len(columns) == 2 and columns[1] == "tools":  # They come with any column of messages.
            columns = columns[:1]
        if wants_ids and self._config.use_sft and self._config.sft_train_on_completion_only:
            logger.warning(f"{source.name} holds ids, which mark no answers, so all of its tokens count in the loss.")
        expected = sum(SHAPES, columns) if use_sft and columns == TEXT else columns
        options = ReadOptions(None if transform else columns, key, wants_ids, source.text_split or "file", delimiter)
        options = dataclasses.replace(
            options, expected_columns=expected, tsv_quoting=source.tsv_quoting, use_sft=use_sft
        )
        options = dataclasses.replace(options, file_type=source.format or "", token_dtype=source.token_dtype or "int64")
        options = dataclasses.replace(options, separator_id=source.document_separator_id)
        formats = {name: plugins.find_format(name) for name in sorted({file.format for file in files})}
        vocab_size = self._limit_of_ids() if wants_ids else None
        token_dtype = source.token_dtype if wants_ids and source.token_dtype else "int64"
        return Recipe(
            (ChatExtractor if use_sft else Extractor)(
                self._role, columns, wants_ids, vocab_size, token_dtype, transform
            ),
            {name: format.with_options(options) for name, format in formats.items()},
            options,
            None if wants_ids else self.tokenizer,
            *(((), ()) if wants_ids else self._marks),
            separator_id=source.document_separator_id if wants_ids else None,
            held_out_fraction=source.held_out_fraction or 0.0,
            transform_name=source.transform or "",
            code_digest=plugins.code_digest([transform, *formats.values()]),
            template=self.chat_template if use_sft else None,
            trains_answers_only=use_sft and self._config.sft_train_on_completion_only,
        )

    def _limit_of_ids(self) -> int | None:
        config = self._config
        is_mixed_with_text = any(
            source.tokenize or (config.tokenize_train_data and source.tokenize is None) for source in config.sources
        )
        if config.vocab_size or is_mixed_with_text or config.tokenizer_path not in ("", BYTE_TOKENIZER):
            return self.vocab_size()
        return None

    @functools.cached_property
    def _marks(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What comes before and after each text."""
        config, tokenizer = self._config, self.tokenizer
        if config.vocab_size and config.vocab_size < tokenizer.vocab_size:
            raise ConfigError(
                f"vocab_size={config.vocab_size} is too small for the {tokenizer.vocab_size} ids of "
                f"{config.tokenizer_path}. Raise it, or leave it unset."
            )
        if config.tokenizer_path == BYTE_TOKENIZER and (config.vocab_size or 0) > 2 * tokenizer.vocab_size:
            logger.warning(
                f"vocab_size is {config.vocab_size}, but text is read as bytes. Did you forget tokenizer_path?"
            )

        def mark(key: str, wanted: bool, token: int | None) -> tuple[int, ...]:
            if wanted and token is None and self._role == "train":
                logger.warning(f"{key} is on, but {config.tokenizer_path} has no such token, so none is added.")
            return (token,) if wanted and token is not None else ()

        return mark("add_bos", config.add_bos, tokenizer.bos_id), mark("add_eos", config.add_eos, tokenizer.eos_id)
