"""Writes a model as a folder that Transformers or PEFT loads."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from jax.sharding import Mesh

from maxdata.config import ModelConfig
from maxdata.config.families import transformers_config
from maxdata.config.schema import MESH_AXES
from maxdata.data.tokenizers.export import has_qwens_rules, transformers_files
from maxdata.errors import ConfigError, DataError
from maxdata.log import logger
from maxdata.model.hf_export import write_adapter, write_json, write_model
from maxdata.training.parameters import merge_adapters
from maxdata.training.trained_model import TrainedModel

# Left from an earlier export, any of these would be loaded together with the new files.
_MODEL_FILES = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_|generation_|tokenizer_)?config\.json"
    r"|chat_template\.(jinja|json)|tokenizer\.(json|model)|(special_tokens_map|added_tokens|vocab)\.json|merges\.txt"
    r"|additional_chat_templates"
)


def export(model: TrainedModel, target: Path, dtype: str | None, as_adapter: bool, overwrites: bool) -> None:
    config = model.config.model
    if as_adapter and not config.lora_rank:
        raise ConfigError("--adapter needs a run that was trained with lora_rank. Leave it out to export the weights.")
    _check_target(model, target, overwrites)
    dtype = dtype or ("float32" if config.lora_rank else config.weight_dtype)
    written = config if as_adapter else _as_written(model)
    documents = _documents(model, written, dtype)
    files = _tokenizer_files(model, "" if as_adapter else documents["config.json"]["model_type"])

    jax.config.update("jax_platforms", "cpu")  # Leaves any accelerator to the job that may be using it.
    parameters = model.load(Mesh([[[jax.devices()[:1]]]], MESH_AXES))
    with _replacing(target) as folder:
        if as_adapter:
            assert model.progress and model.progress.frozen
            base = model.progress.frozen.checkpoint
            if base:
                logger.warning(f"The adapter belongs to the weights in {base}. Export those too.")
            write_adapter(config, parameters, "" if base else config.load_hf_model, folder, dtype)
        else:
            weights = (
                merge_adapters(config, parameters, "bfloat16" if dtype == "bfloat16" else "float32")
                if parameters.adapters
                else parameters.weights
            )
            if written != config:
                biases = np.zeros((config.base_num_decoder_layers, config.base_emb_dim), np.float32)
                weights = weights | {"layers": weights["layers"] | {"attention_out_bias": biases}}
            write_model(written, weights, folder, dtype)
            for name, document in documents.items():
                write_json(folder / name, document)
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
    logger.info(f"Wrote {target}: {', '.join(sorted(filter(_MODEL_FILES.fullmatch, os.listdir(target))))}")


def _as_written(model: TrainedModel) -> ModelConfig:
    """Beside a qwen2 model, AutoTokenizer would give other ids. A Llama with a bias of zeros computes the same."""
    config = model.config.model
    is_qwen2 = transformers_config(config)["model_type"] == "qwen2"
    if (
        not is_qwen2
        or not model.tokenizer
        or has_qwens_rules(model.tokenizer)
        or config.sliding_window_size
        or config.base_emb_dim % config.base_num_query_heads
    ):
        return config
    logger.warning("The model is written as a Llama, since Transformers lets a qwen2 model have only Qwen's tokenizer.")
    return config.model_copy(update={"decoder_block": "llama2", "attention_out_bias": True})


def _tokenizer_files(model: TrainedModel, model_type: str) -> dict[str, bytes]:
    if not model.tokenizer:
        logger.warning("The run names no tokenizer, so none is written. Give tokenizer_path to add one.")
        return {}
    text, tool_text = (model.template.text, model.template.tool_text) if model.has_template else (None, None)
    return transformers_files(model.tokenizer, text, model.added_bos, tool_template=tool_text, model_type=model_type)


def _documents(model: TrainedModel, written: ModelConfig, dtype: str) -> dict[str, dict[str, Any]]:
    published, tokenizer = model.published("config.json"), model.tokenizer
    stop_ids = model.stop_ids(is_chat=bool(tokenizer) and model.is_for_chats)
    special_ids = {
        "bos_token_id": published.get("bos_token_id", tokenizer and tokenizer.bos_id),
        "eos_token_id": stop_ids if len(stop_ids) > 1 else next(iter(stop_ids), None),
        "pad_token_id": published.get("pad_token_id"),
    }
    config = transformers_config(written) | special_ids | {"dtype": dtype, "torch_dtype": dtype}
    if not model.config.model.is_gpt:
        context, length = model.config.data.published_context, model.config.data.max_target_length
        config["max_position_embeddings"] = max(context or 0, length) if model.checkpoint else context or length
    generation = special_ids | model.published("generation_config.json") | {"eos_token_id": special_ids["eos_token_id"]}
    generation.pop("_from_model_config", None)
    return {"config.json": config, "generation_config.json": generation}


def _check_target(model: TrainedModel, target: Path, overwrites: bool) -> None:
    inputs = [
        Path(path).resolve()
        for path in (model.config.model.load_hf_model, model.config.data.tokenizer_path)
        if Path(path).is_absolute()
    ]
    if any(target.resolve() in (path, path.is_file() and path.parent) for path in inputs):
        raise ConfigError(f"--to {target} holds the model or tokenizer that the run builds on. Choose another folder.")
    if target.exists() and not target.is_dir():
        raise ConfigError(f"--to {target} is a file. Name a folder.")
    if target.is_dir() and not overwrites and any(_MODEL_FILES.fullmatch(path.name) for path in target.iterdir()):
        raise ConfigError(f"--to {target} holds a model already. Choose another folder, or add --overwrite.")


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[Path]:
    """An earlier model stays until the new one is written in full."""
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target) as folder:
            yield Path(folder)
            for old in [path for path in target.iterdir() if _MODEL_FILES.fullmatch(path.name)]:
                shutil.rmtree(old) if old.is_dir() else old.unlink()
            (probe := Path(folder, "probe")).touch()
            for new in set(Path(folder).iterdir()) - {probe}:
                if new.suffix == ".safetensors":  # Its writer ignores the umask.
                    shutil.copymode(probe, new)
                new.replace(target / new.name)
    except (OSError, safetensors.SafetensorError) as error:
        raise DataError(f"Cannot write {target}: {error}.\nMake room there, or choose another folder.") from None
