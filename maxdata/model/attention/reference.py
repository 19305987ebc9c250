"""Plain attention, which the kernels are checked against. Its memory grows with heads times the length squared."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from maxdata.config import ModelConfig


def attend(config: ModelConfig, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
    is_seen = segments[:, None, :, None] == segments[:, None, None, :]
    if window := config.sliding_window_size:
        places = jnp.arange(segments.shape[1])
        is_seen &= places[:, None] - places < window
    return checkpoint_name(jax.nn.dot_product_attention(query, key, value, mask=is_seen, is_causal=True), "context")
