"""Picks the attention kernel for the devices, and checks it against the reference before any training."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxdata.config import Config, ModelConfig
from maxdata.distributed import cluster
from maxdata.errors import ConfigError
from maxdata.log import logger
from maxdata.model import kernels
from maxdata.model.decoder import precision_of

NAMES = {kernels.SPLASH: "splash attention", kernels.CUDNN: "cuDNN flash attention", kernels.REFERENCE: "dot_product"}
TOLERANCE = 0.03  # Of the relative error. Rounding to bfloat16 gives under 0.01, and a wrong mask over 0.1.

_FUSED = {"tpu": kernels.SPLASH, "gpu": kernels.CUDNN}
_CHECKED_LENGTH = 1024


def with_kernel(config: Config, mesh: Mesh, can_run: bool = True) -> ModelConfig:
    """The model, with the kernel that it will use. Without `can_run`, the kernel is only compiled."""
    asked, device = config.model.attention, mesh.local_devices[0] if can_run else mesh.devices.flat[0]
    kernel: str = asked
    heads, shards = config.model.base_num_query_heads, mesh.shape["context"] * mesh.shape["tensor"]
    if mesh.shape["context"] > 1 and heads % shards:
        logger.warning(
            f"The context and tensor axes, {shards} devices, do not divide {heads} heads, so they repeat attention."
        )
    if asked in ("autoselected", "flash"):
        kernel = _FUSED.get(device.platform, kernels.REFERENCE if asked == "autoselected" else kernels.SPLASH)
    if kernel != kernels.REFERENCE:
        problem = _problem(kernel, config.model, config.data.max_target_length, device, can_run)
        problem = cluster.first_given("the kernel check", problem or None)
        if problem and asked != "autoselected":
            raise ConfigError(
                f"attention={asked}: {NAMES[kernel]} {problem}.\nSet attention=autoselected to fall back."
            )
        if problem:
            logger.warning(f"Using dot_product attention, which needs far more memory: {NAMES[kernel]} {problem}.")
            kernel = kernels.REFERENCE
        elif can_run:
            logger.info(f"Using {NAMES[kernel]}, which matches the reference on this {device.device_kind}.")
    most_pieces = config.data.max_segments_per_seq if config.data.packing else 1
    return config.model.model_copy(update={"attention": kernel, "most_pieces": most_pieces})


def kernel_error(kernel: str, model: ModelConfig, length: int, device: Any, can_run: bool = True) -> float:
    """The largest relative error among the output and the gradients, on rows of few pieces and of many."""
    length = min(length, _CHECKED_LENGTH + length % _CHECKED_LENGTH)  # As divisible as the real one.
    kv_heads = min(model.base_num_kv_heads, 2)
    heads = kv_heads * model.base_num_query_heads // model.base_num_kv_heads
    random, window = np.random.default_rng(0), min(model.sliding_window_size, length // 8 + 1)
    arrays = [
        random.normal(size=(2, length, count, model.head_dim)).astype(model.dtype)
        for count in (heads, kv_heads, kv_heads, heads)
    ]
    mesh = Mesh([device], ["check"])
    on_device = NamedSharding(mesh, PartitionSpec())

    @functools.partial(jax.jit, in_shardings=on_device, out_shardings=on_device)
    def error(arrays: list[jax.Array], segments: jax.Array) -> jax.Array:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), precision_of(model):
            actual = _output_and_gradients(kernel, arrays, segments, window)
        with jax.default_matmul_precision("highest"):
            exact = [array.astype(jnp.float32) for array in arrays]
            expected = _output_and_gradients(kernels.REFERENCE, exact, segments, window)
        norms = [
            (jnp.linalg.norm(one - other), jnp.linalg.norm(other)) for one, other in zip(actual, expected, strict=True)
        ]
        return jnp.max(jnp.array([off / whole for off, whole in norms]))

    batches = [_packed_rows(random, length, pieces) for pieces in (4, 2 * kernels.MOST_CUDNN_PIECES)]
    compiled = error.lower(arrays, batches[0]).compile()
    return float(np.max([compiled(arrays, segments) for segments in batches])) if can_run else 0.0


def _problem(kernel: str, model: ModelConfig, length: int, device: Any, can_run: bool) -> str | None:
    try:
        error = kernel_error(kernel, model, length, device, can_run)
    except Exception as failure:  # The libraries and the compilers each refuse a shape in their own way.
        return f"cannot take this job ({' '.join(str(failure).split())[:300].rstrip('.')})"
    return None if error < TOLERANCE else f"differs from the reference by {error:.1%} on a test batch"


def _output_and_gradients(kernel: str, arrays: list[jax.Array], segments: jax.Array, window: int) -> list[jax.Array]:
    *inputs, cotangent = arrays
    output, pull_back = jax.vjp(lambda *qkv: kernels.KERNELS[kernel](*qkv, segments, window), *inputs)
    return [output, *pull_back(cotangent)]


def _packed_rows(random: np.random.Generator, length: int, pieces: int) -> np.ndarray:
    """The second row ends in padding."""
    cuts = np.sort(random.integers(length, size=(2, pieces)))
    segments = 1 + (np.arange(length)[:, None] >= cuts[:, None]).sum(axis=-1, dtype=np.int32)
    segments[1, cuts[1, -1] :] = 0
    return segments
