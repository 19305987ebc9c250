"""How weights and activations lie on the mesh. The model's arithmetic does not depend on this."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxdata.config.schema import BATCH_AXES
from maxdata.log import logger

# The mesh axis of each of a weight's last dimensions. Those before, such as the layer, are not split, nor are vectors.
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


def weight_shardings(weights: Any, mesh: Mesh) -> Any:
    """A dimension that its mesh axis does not divide stays whole, so that any model runs on any mesh."""
    left_whole: dict[str, list[str]] = {}

    def sharding(path: Any, weight: Any) -> NamedSharding:
        wanted = _WEIGHT_AXES.get(path[-1].key, ())
        axes = [None] * (weight.ndim - len(wanted)) + list(wanted)
        for dimension, axis in enumerate(axes):
            if axis and weight.shape[dimension] % mesh.shape[axis]:
                left_whole.setdefault(axis, []).append(f"{path[-1].key} ({weight.shape[dimension]})")
                axes[dimension] = None
        return NamedSharding(mesh, PartitionSpec(*axes))

    shardings = jax.tree.map_with_path(sharding, weights)
    for axis, names in left_whole.items():
        logger.warning(f"The {axis} axis of {mesh.shape[axis]} does not divide, so does not split: {', '.join(names)}.")
    return shardings


def by_rows(activations: jax.Array, tensor_dimension: int | None = None) -> jax.Array:
    """Keeps rows on their devices, so that FSDP moves the weights instead. Does nothing outside a mesh."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return activations
    axes: list[Any] = [BATCH_AXES] + [None] * (activations.ndim - 1)
    if tensor_dimension and activations.shape[tensor_dimension] % mesh.shape["tensor"] == 0:
        axes[tensor_dimension] = "tensor"
    return jax.lax.with_sharding_constraint(activations, PartitionSpec(*axes))
