"""JAX's splash attention, for TPUs."""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as library

from maxdata.config import ModelConfig
from maxdata.model.sharding import device_kind

_LANES = 128
_SIZES = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")


def attend(config: ModelConfig, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
    """Off a TPU it is interpreted, which is slow but gives its numbers."""
    (_, length, heads, head_dim), window = query.shape, config.sliding_window_size
    shape = (length, length)
    mask = library.LocalMask(shape, (window - 1, 0), 0) if 0 < window < length else library.CausalMask(shape)
    kernel = library.make_splash_mha_single_device(
        library.MultiHeadMask([mask] * heads),
        block_sizes=block_sizes(config, length),
        residual_checkpoint_name="context",
        interpret="tpu" not in device_kind(),
    )
    query = (query.astype(jnp.float32) * head_dim**-0.5).astype(query.dtype)
    arrays = (array.swapaxes(1, 2) for array in (query, key, value))
    return jax.vmap(kernel)(*arrays, library.SegmentIds(segments, segments)).swapaxes(1, 2)  # type: ignore[union-attr]


def block_sizes(config: ModelConfig, length: int) -> library.BlockSizes:
    """Each is the largest that divides what it is cut from, up to its key."""
    if length % _LANES:
        raise ValueError(f"max_target_length={length} is not a multiple of {_LANES}")
    default = 1024 if "v6" in device_kind() else 512  # Only there do our flags widen the kernel's vector memory.
    sizes: dict[str, int] = {}
    for name in _SIZES:
        most = getattr(config, f"sa_block_{name}") or default
        whole = sizes[f"block_{name.removesuffix('_compute')}"] if name.endswith("_compute") else length
        sizes[f"block_{name}"] = max(size for size in range(_LANES, min(most, whole) + 1, _LANES) if whole % size == 0)
    if config.sa_use_fused_bwd_kernel:
        del sizes["block_q_dq"], sizes["block_kv_dq"]
    return library.BlockSizes(**sizes, use_fused_bwd_kernel=config.sa_use_fused_bwd_kernel)  # type: ignore[arg-type]
