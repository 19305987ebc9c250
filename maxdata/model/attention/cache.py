"""Attention to a key-value cache, for generating."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from maxdata.config import ModelConfig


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
