"""Turns each host's NumPy batches into global jax.Arrays."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from jax._src.interpreters import pxla
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxdata.data.dataset import BatchDataset
from maxdata.distributed import cluster
from maxdata.distributed.layout import BatchLayout, host_places
from maxdata.distributed.prefetch import LocalIterator


class MultiHostDataLoadIterator:
    """Yields batches of global arrays, each assembled ahead of its use.

    From `make_dataset`'s dataset, each host reads only the rows that its devices hold. Any other Grain dataset or
    iterable must yield this host's own rows, which are spread evenly over its devices. Then all hosts stop as soon as
    one runs out; or, with `generate_padding_batch`, a host that has run out gives zeros for ever.

    `local_iterator` yields the host's NumPy batches, and has `get_state` and `set_state` for checkpoints.
    """

    last_local_data: Any

    def __init__(
        self,
        dataloader: Iterable[Any],
        global_mesh: Mesh,
        generate_padding_batch: bool = False,
        expansion_loading_factor_for_grain: float = -1,
        *,
        layout: BatchLayout | None = None,
    ) -> None:
        if not hasattr(dataloader, "__iter__") and not hasattr(dataloader, "as_numpy_iterator"):
            raise ValueError(f"dataloader must be a Grain dataset or another iterable, not {type(dataloader).__name__}")
        if expansion_loading_factor_for_grain > 1:
            raise ValueError("expansion_loading_factor_for_grain is not supported; set expansion_factor_real_data")
        if isinstance(dataloader, BatchDataset) and dataloader.share is None:
            layout = layout or BatchLayout(global_mesh, dataloader.batch_size)
            dataloader = dataloader.with_share(dataclasses.replace(layout.host_share(), may_alias=True))
        self.dataloader, self.global_mesh, self.generate_padding_batch = dataloader, global_mesh, generate_padding_batch
        self.layout = layout
        self._start()

    def reset(self) -> None:
        """Starts again from the first batch. A loader that is its own iterator can only once it has ended."""
        if self.local_iterator.can_restart or self.out_of_data:
            self.close()
            self._start()

    def close(self) -> None:
        """Ends the background thread and any workers."""
        self.local_iterator.close()

    def __iter__(self) -> Self:
        """As in MaxText, a second loop starts over. A restored position stands until a batch has been taken."""
        if self.local_iterator.has_advanced:
            self.reset()
        return self

    def __next__(self) -> Any:
        fetched = self.local_iterator.fetch()
        self.out_of_data = fetched is None
        if fetched:
            self.last_local_data = fetched.host_batch
        can_go_on = bool(fetched) or (self.generate_padding_batch and self.last_local_data is not None)
        # With a layout, all hosts follow one stream, and so end together without being asked.
        if not (can_go_on if self.layout else not cluster.first_given("the next batch", None if can_go_on else 1)):
            raise StopIteration
        return fetched.global_batch if fetched else self._to_global(jax.tree.map(np.zeros_like, self.last_local_data))

    def _start(self) -> None:
        self._to_global = functools.partial(_to_global, self.global_mesh, self.layout)
        self.local_iterator = LocalIterator(self.dataloader, self._to_global)
        self.out_of_data = False
        self.last_local_data = None


def _to_global(mesh: Mesh, layout: BatchLayout | None, host_batch: Any) -> Any:
    def spread_evenly(path: Any, local: Any) -> jax.Array:
        # A device may go on using the memory, which a user's loader may fill again for its next batch.
        local = np.array(local)
        if not local.ndim or len(local) % len(mesh.local_devices):
            raise ValueError(
                f"The rows of batch{jax.tree_util.keystr(path)}, of shape {local.shape}, cannot be split evenly over "
                f"this host's {len(mesh.local_devices)} devices"
            )
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return _assemble(sharding, len(local) // len(mesh.local_devices) * mesh.size, local)

    if layout:
        return {field: _assemble(layout.sharding, layout.loaded_rows, local) for field, local in host_batch.items()}
    return jax.tree.map_with_path(spread_evenly, host_batch)


def _assemble(sharding: NamedSharding, rows: int, local: np.ndarray) -> jax.Array:
    """JAX's public ways work out the placement anew for each array, which takes three times as long as the transfer."""
    array_type, devices, shares = _placement(sharding, (rows, *local.shape[1:]), local.dtype)
    local = local.astype(array_type.dtype, copy=False)
    return pxla.batched_device_put(array_type, sharding, [local[share] for share in shares], devices)


@functools.lru_cache(maxsize=64)
def _placement(sharding: NamedSharding, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, list[Any], list[slice]]:
    """The global array's type, this host's devices, and the rows of its batch that each holds."""
    offsets = {place: offset for offset, place in enumerate(itertools.chain(*host_places(sharding, shape[0])))}
    indices = sharding.addressable_devices_indices_map(shape)
    held = [range(shape[0])[index[0]] for index in indices.values() if index]
    shares = [slice(offsets[places.start], offsets[places.start] + len(places)) for places in held]
    array_type = jax.typeof(jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype), sharding=sharding))
    return array_type, list(indices), shares
