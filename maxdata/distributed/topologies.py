"""Stand-ins for the devices of a TPU pod, for which the real compiler compiles on any machine."""

import dataclasses
import importlib.util
import math
import os
import re
from typing import Any

from maxdata.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Generation:
    name: str  # The compiler's.
    gibibytes: float  # What a program may use on one device.
    dimensions: int
    counted_per_chip: int = 1  # A pod's name may count cores.
    chip_config: str = "default"


GENERATIONS = {
    "v4": Generation("v4", 30.75, 3, 2, "megacore"),
    "v5e": Generation("v5e", 15.75, 2),
    "v5p": Generation("v5", 95.74, 3, 2, "megacore"),
    "v6e": Generation("v6e", 31.25, 2),
    "tpu7x": Generation("tpu7x", 94.75, 3, 2),
}
_SHAPES: dict[int, list[tuple[int, ...]]] = {
    2: [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)],
    3: [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)],
}
_CUBE, _MOST_CUBES = 4, 144  # Larger pods of three dimensions are made of cubes of this edge.


def find_pod(topology: str) -> tuple[Generation, tuple[int, ...]]:
    """Its generation, and its chips along each dimension."""
    match = re.fullmatch(r"(\w+)-([0-9]{1,5})", topology.replace("v5litepod", "v5e"))
    if not match or match[1] not in GENERATIONS:
        raise ConfigError(
            f"compile_topology={topology}: give a TPU pod such as v5e-256. The kinds are {', '.join(GENERATIONS)}."
        )
    generation = GENERATIONS[match[1]]
    shapes = list(_SHAPES[generation.dimensions])
    if generation.dimensions == 3:
        edges = range(1, _MOST_CUBES + 1)
        cubes = [(a, b, c) for a in edges[:6] for b in edges[a - 1 : 12] for c in edges[b - 1 : _MOST_CUBES // a // b]]
        shapes += [tuple(_CUBE * edge for edge in shape) for shape in sorted(cubes, key=sum, reverse=True)]
    by_size = {math.prod(shape) * generation.counted_per_chip: shape for shape in shapes}  # The most compact wins.
    if int(match[2]) not in by_size:
        nearest = sorted(sorted(by_size, key=lambda size: abs(math.log(size / (int(match[2]) or 1))))[:3])
        raise ConfigError(
            f"compile_topology={topology}: no such pod. Sizes near it are {', '.join(map(str, nearest))}."
        )
    return generation, by_size[int(match[2])]


def pod_devices(topology: str, slices: int) -> list[Any]:
    """Call this before JAX touches a device."""
    generation, shape = find_pod(topology)
    if not importlib.util.find_spec("libtpu"):
        raise ConfigError("Compiling for a TPU needs its compiler. Install maxdata[tpu]; no TPU is needed.")
    # Without these, libtpu asks Google Cloud's metadata server, and allows one process on a machine.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0")
    os.environ.update(TPU_ACCELERATOR_TYPE="v5litepod-4", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_LOG_DIR", "disabled")
    import jax
    from jax.experimental import topologies

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program cannot be loaded without the devices.
    is_of_cubes = len(shape) == 3 and min(shape) >= _CUBE
    return topologies.get_topology_desc(
        f"{generation.name}:{'x'.join(map(str, shape))}",
        "tpu",
        chip_config_name=generation.chip_config,
        chips_per_host_bounds=(2, 2, 1) if math.prod(shape) > 1 else (1, 1, 1),
        num_slices=slices,
        wrap=tuple(is_of_cubes or edge == 16 for edge in (*shape, 1)[:3]),
    ).devices
