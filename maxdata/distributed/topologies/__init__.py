"""What `compile_topology` names: stand-ins for devices, for which the real compiler compiles on any machine."""

import re

from maxdata.config import MeshConfig
from maxdata.distributed.topologies.gpu import GPUS, GpuCluster
from maxdata.distributed.topologies.tpu import GENERATIONS, TpuPods
from maxdata.errors import ConfigError

Topology = GpuCluster | TpuPods


def find_topology(config: MeshConfig) -> Topology:
    name, slices = config.compile_topology, max(config.compile_topology_num_slices, 1)
    if match := re.fullmatch(r"(\w+)-([0-9]{1,5})", name.lower().replace("v5litepod", "v5e")):
        if match[1] in GPUS:
            return GpuCluster.of(match[1], int(match[2]), slices)
        if match[1] in GENERATIONS:
            return TpuPods.of(match[1], int(match[2]), slices)
    raise ConfigError(
        f"compile_topology={name}: give a kind of device and a count, such as h100-8 or v5e-256.\n"
        f"The kinds are {', '.join([*GPUS, *GENERATIONS])}."
    )
