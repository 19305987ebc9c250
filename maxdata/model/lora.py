"""LoRA: each adapted module adds `scale * x @ a @ b` to its output. Modules are those of Transformers, as in PEFT."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from maxdata.config import ModelConfig
from maxdata.config.model import Matrix
from maxdata.model.products import product

Weights = dict[str, Any]  # Nested by module; the form in which weights are trained and stored.

NEW_TOKENS = "new_tokens"  # Among the adapters: what is added to these weights for tokens that the model never saw.
VOCABULARY_AXES = {"embedding": 0, "head": 1}


def initial_adapters(config: ModelConfig) -> Weights:
    """Stacked by layer. They change nothing at first."""
    layers, rank, adapters = config.base_num_decoder_layers, config.lora_rank, {}
    for index, (module, matrices) in enumerate(config.adapted_modules().items()):
        inputs, outputs = config.size_of(matrices[0])[0], sum(config.size_of(matrix)[1] for matrix in matrices)
        key = jax.random.fold_in(jax.random.key(config.init_weights_seed), index)
        a = jax.random.uniform(key, (layers, inputs, rank), minval=-1) * inputs**-0.5
        adapters[module] = {"a": a, "b": jnp.zeros((layers, rank, outputs))}
    if config.lora_rank and config.new_token_ids:
        shape = len(range(*config.new_token_ids)), config.base_emb_dim
        names = ["embedding"] if config.logits_via_embedding else list(VOCABULARY_AXES)
        adapters[NEW_TOKENS] = {f"{name}_rows": jnp.zeros(shape) for name in names}
    return adapters


def with_new_tokens(config: ModelConfig, weights: Weights, adapters: Weights) -> tuple[Weights, Weights]:
    """The weights with the new tokens' rows as trained, and the adapters of the layers."""
    weights, ids = dict(weights), slice(*config.new_token_ids or (0, 0))
    for name, rows in adapters.get(NEW_TOKENS, {}).items():
        weight = weights[name := name.removesuffix("_rows")].astype(rows.dtype)
        weights[name] = weight.at[:, ids].add(rows.T) if VOCABULARY_AXES[name] else weight.at[ids].add(rows)
    return weights, {module: adapter for module, adapter in adapters.items() if module != NEW_TOKENS}


def adapter_output(config: ModelConfig, adapters: Weights, matrix: Matrix, x: jax.Array) -> jax.Array | None:
    """[rows, length, outputs], or None if the matrix has no adapter."""
    for adapted, a, b in _factors(config, adapters):
        if adapted == matrix:
            return product(product(x.reshape(*x.shape[:2], -1), a, "a"), b, "b")
    return None


def merged(config: ModelConfig, weights: Weights, adapters: Weights, dtype: str | None = None) -> Weights:
    """Adapted weights get the type `dtype`. In bfloat16, part of a small change is rounded away."""
    stored = weights
    weights, adapters = with_new_tokens(config, weights, adapters)
    weights |= {
        name: weights[name].astype(dtype or stored[name].dtype)
        for name in VOCABULARY_AXES.keys() & weights.keys()
        if config.new_token_ids
    }
    layers = dict(weights["layers"])
    for (name, branch), a, b in _factors(config, adapters):
        layers[name] = layers[name].astype(dtype or layers[name].dtype)
        part = layers[name].at[... if branch is None else (slice(None), branch)]
        change = jnp.matmul(a, b, precision="highest").reshape(part.get().shape)
        layers[name] = part.set((part.get() + change).astype(layers[name].dtype))
    return weights | {"layers": layers}


def _factors(config: ModelConfig, adapters: Weights) -> Iterator[tuple[Matrix, jax.Array, jax.Array]]:
    for module, adapter in adapters.items():
        for matrix, columns in config.columns_of(module).items():
            yield matrix, adapter["a"], config.lora_scale * adapter["b"][..., columns]
