"""How weights and activations lie on the mesh. The model's arithmetic does not depend on this."""

import math
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxdata.config.schema import BATCH_AXES
from maxdata.log import logger

# The mesh axis of each of a weight's last dimensions. Those before, such as the layer, are not split, nor are vectors.
# Whatever lies along fsdp lies along context too.
_WEIGHT_AXES: dict[str, tuple[str | None, ...]] = {
    "embedding": ("tensor", "fsdp"),
    "head": ("fsdp", "tensor"),
    "query": ("fsdp", "tensor", None),
    "key": ("fsdp", "tensor", None),
    "value": ("fsdp", "tensor", None),
    "attention_out": ("tensor", None, "fsdp"),
    "mlp_in": ("fsdp", "tensor"),
    "mlp_out": ("tensor", "fsdp"),
    "position_embedding": (None, "fsdp"),
    "a": ("fsdp", None),
    "b": (None, "fsdp"),
}
_HEAD_AXES = ("tensor", "context")


def weight_shardings(weights: Any, mesh: Mesh) -> Any:
    """A dimension that its mesh axis does not divide stays whole, so that any model runs on any mesh."""
    left_whole: dict[str, list[str]] = {}

    def sharding(path: Any, weight: Any) -> NamedSharding:
        wanted, spec = _WEIGHT_AXES.get(path[-1].key, ()), []
        for size, kind in zip(weight.shape, [None] * (weight.ndim - len(wanted)) + list(wanted), strict=True):
            axes = {"fsdp": ("fsdp", "context"), "tensor": ("tensor",), None: ()}[kind]
            spec.append(_dividing(size, axes, mesh))
            for axis in set(axes) - set(spec[-1]):
                left_whole.setdefault(axis, []).append(f"{path[-1].key} ({size})")
        return NamedSharding(mesh, PartitionSpec(*spec))

    shardings = jax.tree.map_with_path(sharding, weights)
    for axis, names in left_whole.items():
        logger.warning(f"The {axis} axis of {mesh.shape[axis]} does not divide, so does not split: {', '.join(names)}.")
    return shardings


def by_rows(activations: jax.Array, tensor_dimension: int | None = None) -> jax.Array:
    """Keeps [rows, length, ...] on their devices, so that FSDP moves the weights instead."""
    return _constrained(activations, {1: ("context",)} | ({tensor_dimension: ("tensor",)} if tensor_dimension else {}))


def by_heads(activations: jax.Array) -> jax.Array:
    """For attention, which needs a row's whole length."""
    return _constrained(activations, {2: _HEAD_AXES})


def token_shards(length: int) -> tuple[int, int]:
    """Into how many parts the devices cut a batch's rows, and each row."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return 1, 1
    parts = mesh.shape["context"]
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES), 1 if length % parts else parts


def by_shards(array: jax.Array, tensor_dimension: int | None = None) -> jax.Array:
    """For an array whose first dimension counts the parts of `token_shards`."""
    tensor = {tensor_dimension: ("tensor",)} if tensor_dimension else {}
    return _constrained(array, {0: (*BATCH_AXES, "context"), **tensor})


def on_every_shard(head: jax.Array) -> jax.Array:
    return _constrained(head, {0: (), 1: ("tensor",)})


def device_kind() -> str:
    """Of the devices that the program is for, which this machine may lack. In lower case."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return str(device.device_kind if device else jax.default_backend()).lower()


def is_one_cpu() -> bool:
    return device_kind() == "cpu" and jax.sharding.get_abstract_mesh().size <= 1


def head_axes(heads: int) -> tuple[str, ...]:
    return _dividing(heads, _HEAD_AXES, jax.sharding.get_abstract_mesh())


def _constrained(activations: jax.Array, axes: dict[int, tuple[str, ...]]) -> jax.Array:
    """Does nothing outside a mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return activations
    spec = [_dividing(size, axes.get(dimension, ()), mesh) for dimension, size in enumerate(activations.shape)]
    return jax.lax.with_sharding_constraint(activations, PartitionSpec(spec[0] if 0 in axes else BATCH_AXES, *spec[1:]))


def _dividing(size: int, axes: tuple[str, ...], mesh: Any) -> tuple[str, ...]:
    kept = []
    for axis in axes:
        if size % mesh.shape[axis] == 0:
            kept.append(axis)
            size //= mesh.shape[axis]
    return tuple(kept)
