"""Causal attention within each packed piece, by the reference, its form for a CPU, or a fused kernel.

Arrays are [rows, length, heads, head_dim]. Padding attends to padding, so no softmax is empty.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from maxdata.config import ModelConfig
from maxdata.config.schema import BATCH_AXES
from maxdata.model import cpu_attention
from maxdata.model.sharding import by_heads, device_kind, head_axes

SPLASH, CUDNN, REFERENCE = "flash", "cudnn_flash_jax", "dot_product"
MOST_CUDNN_PIECES = 32  # cuDNN keeps statistics for so many pieces of full length in each row.

_SPLASH_BLOCKS = (512, 256, 128)

Kernel = Callable[..., jax.Array]


def attend(config: ModelConfig, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
    """Each device gets whole rows for some heads. With context parallelism, that takes an all-to-all."""
    mesh, window = jax.sharding.get_abstract_mesh(), config.sliding_window_size
    is_fused = config.attention in (SPLASH, CUDNN)
    plain: Kernel = cpu_attention.in_blocks if device_kind() == "cpu" else reference
    kernel: Kernel = functools.partial(KERNELS[config.attention] if is_fused else plain, window=window)
    if config.attention == CUDNN and 0 < config.most_pieces < MOST_CUDNN_PIECES:
        kernel = functools.partial(kernel, has_few_pieces=True)
    if mesh.empty:
        return kernel(query, key, value, segments)
    axes = head_axes(query.shape[2])
    shards = math.prod(mesh.shape[axis] for axis in axes)
    key, value = (_with_heads(array, math.lcm(array.shape[2], shards)) for array in (key, value))
    if is_fused:  # XLA cannot partition these by itself.
        heads = PartitionSpec(BATCH_AXES, None, axes)
        specs = (heads, heads, heads, PartitionSpec(BATCH_AXES))
        kernel = jax.shard_map(kernel, in_specs=specs, out_specs=heads, check_vma=False)
    return by_heads(kernel(by_heads(query), by_heads(key), by_heads(value), segments))


def reference(query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, window: int) -> jax.Array:
    return jax.nn.dot_product_attention(query, key, value, mask=_mask(segments, window), is_causal=True)


def splash(query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, window: int) -> jax.Array:
    """Off a TPU it is interpreted, which is slow but gives its numbers."""
    from jax.experimental.pallas.ops.tpu import splash_attention as library

    _, length, heads, head_dim = query.shape
    block = next((block for block in _SPLASH_BLOCKS if length % block == 0), None)
    if not block:
        raise NotImplementedError(f"max_target_length={length} is not a multiple of {_SPLASH_BLOCKS[-1]}")
    shape = (length, length)
    mask = library.LocalMask(shape, (window - 1, 0), 0) if 0 < window < length else library.CausalMask(shape)
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([mask] * heads),
        block_sizes=library.BlockSizes(*[block] * 8),  # type: ignore[arg-type]
        residual_checkpoint_name="context",
        interpret="tpu" not in device_kind(),
    )
    query = (query.astype(jnp.float32) * head_dim**-0.5).astype(query.dtype)
    arrays = (array.swapaxes(1, 2) for array in (query, key, value))
    return jax.vmap(kernel)(*arrays, library.SegmentIds(segments, segments)).swapaxes(1, 2)  # type: ignore[union-attr]


def cudnn(
    query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array, window: int, has_few_pieces: bool = False
) -> jax.Array:
    """By the pieces' offsets. That needs Hopper and few pieces; otherwise it takes a mask, which all heads share."""
    from jax._src.cudnn import fused_attention_stablehlo as library  # JAX's public form has no offsets.

    fused: Kernel = functools.partial(library.dot_product_attention, scale=query.shape[-1] ** -0.5)
    length = segments.shape[1]
    is_start = jnp.diff(segments, axis=1, prepend=-1) != 0

    def by_mask() -> jax.Array:
        return fused(query, key, value, mask=_mask(segments, window), mask_type=library.MaskType.CAUSAL)

    def by_offsets() -> jax.Array:
        starts = jax.vmap(lambda row: jnp.flatnonzero(row, size=MOST_CUDNN_PIECES + 1, fill_value=length))(is_start)
        sizes = jnp.where(starts[:, :-1] < length, jnp.diff(starts), -1).astype(jnp.int32)
        offsets = jnp.where(starts < length, starts, -1).astype(jnp.int32)
        # JAX 0.10 counts the offsets of keys with the queries' number of heads.
        arrays = (_with_heads(array, query.shape[2]) for array in (query, key, value))
        places = {"q_seqlen": sizes, "kv_seqlen": sizes, "q_offsets": offsets, "kv_offsets": offsets}
        reach = window if 0 < window < length else None
        return fused(*arrays, **places, mask_type=library.MaskType.PADDING_CAUSAL, sliding_window_length=reach)

    if not library.check_compute_capability("9.0"):
        return by_mask()
    if has_few_pieces:
        return by_offsets()
    # Otherwise both branches would have to hand the backward pass a mask.
    return jax.lax.cond(is_start.sum(axis=1).max() <= MOST_CUDNN_PIECES, by_offsets, jax.checkpoint(by_mask))


KERNELS: dict[str, Kernel] = {SPLASH: splash, CUDNN: cudnn, REFERENCE: reference}


def _mask(segments: jax.Array, window: int) -> jax.Array:
    """[rows, 1, length, length], before causality."""
    places = jnp.arange(segments.shape[1])
    same_piece = segments[:, None, :, None] == segments[:, None, None, :]
    return same_piece & (places[:, None] - places < window) if window else same_piece


def _with_heads(array: jax.Array, heads: int) -> jax.Array:
    return jnp.repeat(array, heads // array.shape[2], axis=2) if heads > array.shape[2] else array
