"""Causal attention within each packed piece. Each kernel is a module here, with an `attend` like this one's.

Arrays are [rows, length, heads, head_dim]. At padding a kernel's result is finite, and otherwise its own affair.
A kernel gives the name "context" to whatever a remat policy must keep to spare its forward pass.
"""

import functools
import importlib
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from maxdata.config import ModelConfig
from maxdata.model.sharding import batch_axes, by_heads, head_axes

REFERENCE, SPLASH, GPU_FLASH, CPU_BLOCKS = "dot_product", "flash", "gpu_flash", "cpu_blocks"

_MODULES = {REFERENCE: "reference", SPLASH: "splash", GPU_FLASH: "gpu", CPU_BLOCKS: "cpu", "autoselected": "reference"}


def kernel_of(config: ModelConfig) -> Callable[..., jax.Array]:
    """For one device's rows and heads. Pallas is slow to import, so only the kernel in use is."""
    return functools.partial(importlib.import_module(f"{__name__}.{_MODULES[config.attention]}").attend, config)


def attend(config: ModelConfig, query: jax.Array, key: jax.Array, value: jax.Array, segments: jax.Array) -> jax.Array:
    """Each device gets whole rows for some heads. With context parallelism, that takes an all-to-all."""
    mesh, kernel = jax.sharding.get_abstract_mesh(), kernel_of(config)
    if mesh.empty:
        return kernel(query, key, value, segments)
    axes = head_axes(query.shape[2])
    shards = math.prod(mesh.shape[axis] for axis in axes)
    key, value = (_with_heads(array, math.lcm(array.shape[2], shards)) for array in (key, value))
    if config.attention in (SPLASH, GPU_FLASH):  # XLA cannot partition these by itself.
        heads = PartitionSpec(batch_axes(), None, axes)
        specs = (heads, heads, heads, PartitionSpec(batch_axes()))
        kernel = jax.shard_map(kernel, in_specs=specs, out_specs=heads, check_vma=False)
    return by_heads(kernel(by_heads(query), by_heads(key), by_heads(value), segments))


def _with_heads(array: jax.Array, heads: int) -> jax.Array:
    """Only where there are more devices than heads to share out. The copies' gradients are summed in float32."""
    copies = heads // array.shape[2]
    return jnp.repeat(array.astype(jnp.float32), copies, axis=2).astype(array.dtype) if copies > 1 else array
