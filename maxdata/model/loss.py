"""The head, the cross-entropy and their gradients in one pass over chunks, so that a batch's logits never exist.

In einsums: s shards of the batch, t a shard's tokens in one chunk, d width, v vocabulary.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from maxdata.config import ModelConfig
from maxdata.model.decoder import Decoder
from maxdata.model.sharding import by_shards, on_every_shard, token_shards

_SMALL_CHUNK_TOKENS = 512


class TokenLosses(NamedTuple):
    """[rows, length], and 0 where there is no target. No gradient flows through them."""

    cross_entropy: jax.Array
    squared_log_normaliser: jax.Array  # What the z-loss penalises.


def summed_loss(
    model: Decoder, hidden: jax.Array, targets: jax.Array, is_trained: jax.Array, z_multiplier: float = 0.0
) -> tuple[jax.Array, TokenLosses]:
    """Cross-entropy plus z-loss, summed over the trained targets."""
    rows, length = targets.shape
    row_shards, length_shards = token_shards(length)
    grid = (row_shards, rows // row_shards, length_shards, length // length_shards)
    tokens = grid[1] * grid[3]
    # Each chunk passes over the head and its gradient, so very small ones cost time and save no memory.
    chunks = min(model.config.num_vocab_tiling, max(tokens // min(hidden.shape[-1], _SMALL_CHUNK_TOKENS), 1))

    def in_chunks(array: jax.Array) -> jax.Array:
        """[chunks, s, t, ...]. No token moves to another device."""
        rest = array.shape[2:]
        array = array.reshape(*grid, *rest).swapaxes(1, 2).reshape(-1, tokens, *rest)
        array = jnp.pad(array, [(0, 0), (0, -tokens % chunks)] + [(0, 0)] * len(rest))
        return array.reshape(len(array), chunks, -1, *rest).swapaxes(0, 1)

    def in_rows(array: jax.Array) -> jax.Array:
        array = array.swapaxes(0, 1).reshape(row_shards, length_shards, -1)[..., :tokens]
        return array.reshape(row_shards, length_shards, grid[1], grid[3]).swapaxes(1, 2).reshape(rows, length)

    hidden, head = model.head_operands(hidden)
    total, losses = _fused(model.config, z_multiplier, head, *map(in_chunks, (hidden, targets, is_trained)))
    return total, TokenLosses(*map(in_rows, losses))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _fused(
    config: ModelConfig, z_multiplier: float, head: jax.Array, hidden: jax.Array, targets: jax.Array, mask: jax.Array
) -> tuple[jax.Array, TokenLosses]:
    return _forward(config, z_multiplier, head, hidden, targets, mask)[0]  # XLA drops the unused gradients.


def _forward(
    config: ModelConfig, z_multiplier: float, head: jax.Array, hidden: jax.Array, targets: jax.Array, mask: jax.Array
) -> tuple[tuple[jax.Array, TokenLosses], tuple[jax.Array | None, jax.Array]]:
    """The head is gathered once, and each shard sums its own gradient of it, so that no chunk waits for the network."""
    head, product = on_every_shard(head), functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def add_chunk(head_gradient: jax.Array | None, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array | None, Any]:
        hidden, targets, mask = chunk
        logits = by_shards(product("std,dv->stv", hidden, head), 2) * config.logit_scale
        log_normaliser = jax.nn.logsumexp(logits, axis=-1)
        # A masked sum, unlike a gather, stays local when the vocabulary is split over devices.
        is_target = jnp.arange(logits.shape[-1]) == targets[..., None]
        cross_entropy = log_normaliser - jnp.sum(logits, axis=-1, where=is_target)
        shares = jnp.exp(logits - log_normaliser[..., None]) * (1 + 2 * z_multiplier * log_normaliser[..., None])
        slope = jnp.where(mask[..., None], (shares - is_target) * config.logit_scale, 0).astype(head.dtype)
        if head_gradient is not None:
            head_gradient = by_shards(head_gradient + product("std,stv->sdv", hidden, slope), 2)
        losses = TokenLosses(jnp.where(mask, cross_entropy, 0), jnp.where(mask, log_normaliser**2, 0))
        return head_gradient, (losses, by_shards(product("stv,dv->std", slope, head)).astype(hidden.dtype))

    zeros = None if config.lora_rank else by_shards(jnp.zeros((hidden.shape[1], *head.shape)), 2)
    head_gradient, (losses, hidden_gradient) = jax.lax.scan(add_chunk, zeros, (hidden, targets, mask))
    if head_gradient is not None:  # It crosses the network in the activations' type, as the layers' gradients do.
        head_gradient = jnp.sum(head_gradient.astype(head.dtype), axis=0, dtype=head.dtype)
    total = jnp.sum(losses.cross_entropy) + z_multiplier * jnp.sum(losses.squared_log_normaliser)
    return (total, losses), (head_gradient, hidden_gradient)


def _backward(
    config: ModelConfig,
    z_multiplier: float,
    gradients: tuple[jax.Array | None, jax.Array],
    cotangents: tuple[jax.Array, TokenLosses],
) -> tuple[jax.Array | None, ...]:
    return *jax.tree.map(lambda gradient: (gradient * cotangents[0]).astype(gradient.dtype), gradients), None, None


_fused.defvjp(_forward, _backward)
