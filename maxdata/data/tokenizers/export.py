"""The files from which Transformers' AutoTokenizer gives our ids."""

import json

import orjson

from maxdata.data.tokenizers import descriptions
from maxdata.data.tokenizers.base import Tokenizer
from maxdata.data.tokenizers.settings import NEW_TOKENS_KEY, TOOL_TEMPLATE_FILE
from maxdata.log import logger

_KEPT_SETTINGS = ("model_max_length", "padding_side")


def has_qwens_rules(tokenizer: Tokenizer) -> bool:
    """Beside a qwen2 model, AutoTokenizer applies them whatever the files say."""
    qwen = descriptions.byte_level({}, [], descriptions.QWEN2_PATTERN)
    return all(tokenizer.pipeline.exported.get(step) == qwen[step] for step in ("normalizer", "pre_tokenizer"))


def transformers_files(
    tokenizer: Tokenizer,
    chat_template: str | None,
    add_bos: bool | None,
    *,
    tool_template: str | None = None,
    model_type: str = "",
) -> dict[str, bytes]:
    """With `add_bos=None`, a text gets the special tokens that the original files give it. Raises ConfigError."""
    pipeline, original = tokenizer.pipeline, tokenizer.settings.values
    description = dict(pipeline.exported)
    if description["model"].get("dropout"):
        description["model"] = description["model"] | {"dropout": None}
    if add_bos is not None:
        bos = next((name for name, token in pipeline.ids.items() if add_bos and token == tokenizer.bos_id), None)
        description["post_processor"] = descriptions.surround(pipeline.ids, bos)
    if model_type == "qwen2" and not has_qwens_rules(tokenizer):
        logger.warning(
            "Beside a qwen2 model, AutoTokenizer splits text by Qwen's rules, which are not this tokenizer's. "
            "Load it with PreTrainedTokenizerFast.from_pretrained."
        )
    settings = {
        # Other classes would replace the steps of tokenizer.json by their own. Transformers 4 knows this name too.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        # Where a role is left out, a class that AutoTokenizer insists on would invent a token.
        **dict.fromkeys(["bos_token", "eos_token", "unk_token", "pad_token"]),
        **pipeline.names,
        **({NEW_TOKENS_KEY: pipeline.new_tokens} if pipeline.new_tokens else {}),
        **{key: original[key] for key in _KEPT_SETTINGS if key in original},
    }
    files = {
        "tokenizer.json": orjson.dumps(description),
        "tokenizer_config.json": json.dumps(settings, indent=2).encode(),
    }
    templates = {"chat_template.jinja": chat_template, TOOL_TEMPLATE_FILE: tool_template}
    return files | {name: text.encode() for name, text in templates.items() if text}
