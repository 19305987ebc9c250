"""Rotary positions, and causal attention that stays within each packed piece."""

import jax
import jax.numpy as jnp


def rotate(heads: jax.Array, positions: jax.Array, max_timescale: float) -> jax.Array:
    """RoPE on [rows, length, heads, head_dim], pairing the two halves of each head."""
    half = heads.shape[-1] // 2
    angles = positions[:, :, None, None] * max_timescale ** (-jnp.arange(half) / half)
    first, second = jnp.split(heads.astype(jnp.float32), 2, axis=-1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(heads.dtype)


def attend(query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
    """Arrays are [rows, length, heads, head_dim]. Padding attends to padding, so no softmax is empty."""
    same_piece = segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=same_piece, is_causal=True)
