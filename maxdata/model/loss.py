"""Cross-entropy in chunks, so that a batch's logits never exist all at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxdata.model.decoder import Decoder


class LossSums(NamedTuple):
    cross_entropy: jax.Array
    squared_log_normaliser: jax.Array  # What the z-loss penalises.


def loss_sums(model: Decoder, hidden: jax.Array, targets: jax.Array, is_trained: jax.Array) -> LossSums:
    """Sums over the trained targets. The backward pass computes each chunk's logits again."""
    rows, length = targets.shape
    chunks = min(model.config.num_vocab_tiling, length)

    def in_chunks(array: jax.Array) -> jax.Array:
        """A chunk takes every so many places, which moves none between devices along the context axis."""
        padded = jnp.pad(array, [(0, 0), (0, -length % chunks)] + [(0, 0)] * (array.ndim - 2))
        return jnp.moveaxis(padded.reshape(rows, -1, chunks, *array.shape[2:]), 2, 0)

    def chunk_sums(chunk: tuple[jax.Array, ...]) -> LossSums:
        hidden, targets, is_trained = chunk
        logits = model.logits(hidden)
        log_normaliser = jax.nn.logsumexp(logits, axis=-1)
        # A masked sum, unlike a gather, stays local when the vocabulary is split over devices.
        target_logits = jnp.sum(logits, axis=-1, where=jnp.arange(logits.shape[-1]) == targets[..., None])
        return LossSums(
            jnp.sum(log_normaliser - target_logits, where=is_trained), jnp.sum(log_normaliser**2, where=is_trained)
        )

    chunked = tuple(map(in_chunks, (hidden, targets, is_trained)))
    return LossSums(*map(jnp.sum, jax.lax.map(jax.checkpoint(chunk_sums, prevent_cse=False), chunked)))
