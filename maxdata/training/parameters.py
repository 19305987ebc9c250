"""Loads weights from a pretrained model or a checkpoint. A LoRA checkpoint only points at its frozen weights."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from maxdata.config import Config, ModelConfig
from maxdata.config.pretrained import Pretrained
from maxdata.distributed import cluster
from maxdata.errors import ConfigError, DataError
from maxdata.log import logger
from maxdata.model.decoder import Parameters, abstract_parameters
from maxdata.model.growth import grown
from maxdata.model.hf_import import import_weights
from maxdata.model.lora import VOCABULARY_AXES, Weights, merged
from maxdata.run.checkpoints.paths import find_checkpoint
from maxdata.run.progress import FrozenWeights, Progress, lora_keys, saved_model
from maxdata.storage import Location, locate


class Loaded(NamedTuple):
    parameters: Parameters  # With adapters only if the checkpoint's are those that the config asks for.
    frozen: FrozenWeights | None  # Where the weights came from, if the config has LoRA.


def load_parameters(config: Config, checkpoint: Location | None, mesh: Mesh) -> Loaded:
    """Without a checkpoint, from `load_hf_model`."""
    progress = Progress.read(checkpoint) if checkpoint else None
    if checkpoint and progress and progress.frozen and saved_model(progress).adaptation() == config.model.adaptation():
        weights, adapters = frozen_weights(config, checkpoint, mesh), _restore(config.model, checkpoint, mesh)
        return Loaded(Parameters(weights, adapters), progress.frozen)
    weights, fingerprint = _whole(config, checkpoint, mesh)
    frozen = FrozenWeights(str(checkpoint or ""), fingerprint) if config.model.lora_rank else None
    return Loaded(Parameters(weights, {}), frozen)


def frozen_weights(config: Config, checkpoint: Location, mesh: Mesh) -> Weights:
    """Those on which the checkpoint's adapters were trained."""
    progress = Progress.read(checkpoint)
    assert progress.frozen
    base = _find_base(config, checkpoint, progress.frozen) if progress.frozen.checkpoint else None
    pretrained = config.model.load_hf_model or saved_model(progress).load_hf_model
    weights, fingerprint = _whole(config.with_model(load_hf_model=pretrained), base, mesh)
    if fingerprint != progress.frozen.fingerprint:
        raise DataError(
            f"The adapters in {checkpoint} were trained on other weights than {base or pretrained} holds.\n"
            f"They need what {progress.frozen.checkpoint or saved_model(progress).load_hf_model} held then."
        )
    return weights


def merge_adapters(model: ModelConfig, parameters: Parameters, dtype: str | None = None) -> Weights:
    shardings = jax.tree.map(lambda weight: weight.sharding, parameters.weights)
    merge = jax.jit(functools.partial(merged, model, dtype=dtype), out_shardings=shardings, donate_argnums=0)
    return dict(cluster.starting_together(merge)(*parameters))


def _whole(config: Config, checkpoint: Location | None, mesh: Mesh) -> tuple[Weights, int]:
    """With any adapters merged in, and their fingerprint."""
    model, progress = config.model, Progress.read(checkpoint) if checkpoint else None
    if checkpoint and progress and progress.frozen:
        model = model.model_copy(update=lora_keys(progress))
        adapters = _restore(model, checkpoint, mesh)
        fingerprint = (progress.frozen.fingerprint + _fingerprint(adapters)) % 2**32  # A merge may round otherwise.
        return merge_adapters(model, Parameters(frozen_weights(config, checkpoint, mesh), adapters)), fingerprint
    logger.info(f"Loading weights from {checkpoint or model.load_hf_model}")
    if checkpoint and progress:
        stored = model.model_copy(update={"lora_rank": 0, "vocab_size": saved_model(progress).vocab_size})
        weights = _restore(stored, checkpoint, mesh)
    else:
        pretrained = Pretrained(model.load_hf_model, config.data.hf_access_token)
        stored = model.model_copy(update={"vocab_size": min(pretrained.config()["vocab_size"], model.vocab_size or 0)})
        weights = import_weights(stored, pretrained, abstract_parameters(stored, mesh).weights)
    fingerprint = _fingerprint(weights)  # Before they grow, since a mean's rounding depends on the mesh.
    if stored.vocab_size != model.vocab_size:
        logger.info(f"The embedding grows from {stored.vocab_size:,} to {model.vocab_size:,} rows.")
        weights = grown_like(weights, abstract_parameters(model, mesh).weights)
    return weights, fingerprint


def grown_like(weights: Weights, abstract: Weights, mode: str = "mean") -> Weights:
    grow = functools.partial(grown, vocab_size=abstract["embedding"].shape[0], mode=mode)
    resized = {name: weights[name] for name in VOCABULARY_AXES if name in weights}
    shardings = {name: abstract[name].sharding for name in resized}
    return weights | dict(cluster.starting_together(jax.jit(grow, out_shardings=shardings))(resized))


def _restore(model: ModelConfig, checkpoint: Location, mesh: Mesh) -> Weights:
    from maxdata.run.checkpoints.restoring import restore_weights  # Orbax is slow to import.

    return restore_weights(checkpoint, abstract_parameters(model, mesh).trained)


def _find_base(config: Config, checkpoint: Location, frozen: FrozenWeights) -> Location:
    """Where it was; or beside this run, if the two have moved; or where the config says."""
    was = locate(frozen.checkpoint)
    beside = checkpoint.parent.parent.parent / was.parent.parent.name / was.parent.name / was.name
    for candidate in filter(None, (frozen.checkpoint, str(beside), config.checkpoint.load_parameters_path)):
        try:
            found = find_checkpoint("load_parameters_path", candidate)
        except ConfigError:
            continue
        if found.parent != checkpoint.parent:
            return found
    raise DataError(f"{checkpoint} holds only adapters, and their weights are gone from {was}.\nPut them back there.")


def _fingerprint(weights: Weights) -> int:
    """The same on every mesh, and for either `weight_dtype`."""

    def bit_sum(weight: jax.Array) -> jax.Array:
        return jnp.sum(jax.lax.bitcast_convert_type(weight.astype(jnp.bfloat16), jnp.uint16), dtype=jnp.uint32)

    sums = cluster.starting_together(jax.jit(functools.partial(jax.tree.map, bit_sum)))(weights)
    return sum(map(int, jax.tree.leaves(sums))) % 2**32
