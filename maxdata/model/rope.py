"""Rotary positions."""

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
