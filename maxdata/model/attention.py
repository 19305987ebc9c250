"""Rotary positions, and attention to a key-value cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from maxdata.config import ModelConfig


def rotate(heads: jax.Array, positions: jax.Array, config: ModelConfig) -> jax.Array:
    """RoPE on [rows, length, heads, head_dim], pairing the two halves of each head."""
    angles = positions[:, :, None, None] * jnp.asarray(_frequencies(config))
    first, second = jnp.split(heads.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


def _frequencies(config: ModelConfig) -> np.ndarray:
    """Rounded at the same points as in Transformers, since a late position multiplies any difference."""
    exponents = np.arange(0, config.head_dim, 2, dtype=np.float32) / config.head_dim
    frequencies = 1 / (config.rope_max_timescale ** exponents.astype(np.float64)).astype(np.float32)
    if config.rope_type == "llama3.1":
        turns = config.rope_original_length * frequencies / (2 * np.pi)
        kept = np.interp(turns, [config.rope_low_frequency_factor, config.rope_high_frequency_factor], [0, 1])
        frequencies = frequencies * (kept + (1 - kept) / config.rope_scaling_factor)
    return np.asarray(frequencies / config.rope_linear_scaling_factor, np.float32)


class Cache(NamedTuple):
    """The keys and values of the tokens so far. Rows are padded on the left, so all of them grow at one place."""

    keys: jax.Array  # [layers, rows, capacity, heads, head_dim]
    values: jax.Array
    starts: jax.Array  # [rows]: where each row's padding ends.
    length: jax.Array

    @classmethod
    def empty(cls, config: ModelConfig, starts: jax.Array, capacity: int) -> "Cache":
        shape = (config.base_num_decoder_layers, len(starts), capacity, config.base_num_kv_heads, config.head_dim)
        return cls(jnp.zeros(shape, config.dtype), jnp.zeros(shape, config.dtype), starts, jnp.array(0))

    def with_tokens(self, layer: jax.Array, key: jax.Array, value: jax.Array) -> "Cache":
        place = (layer, 0, self.length, 0, 0)
        return self._replace(
            keys=jax.lax.dynamic_update_slice(self.keys, key[None], place),
            values=jax.lax.dynamic_update_slice(self.values, value[None], place),
        )

    def attend(self, layer: jax.Array, query: jax.Array, window: int) -> jax.Array:
        places = jnp.arange(self.keys.shape[2])
        distance = (self.length + jnp.arange(query.shape[1]))[:, None] - places
        is_near = (distance >= 0) & (distance < (window or len(places)))
        is_seen = is_near & (places >= self.starts[:, None, None, None]) | (distance == 0)
        return jax.nn.dot_product_attention(query, self.keys[layer], self.values[layer], mask=is_seen)
