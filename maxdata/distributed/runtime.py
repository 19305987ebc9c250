"""Joins the cluster, if there is one, and finds the devices."""

import functools
import importlib.util
import os
from typing import Any

import jax

from maxdata.config import RuntimeConfig
from maxdata.distributed import cluster
from maxdata.errors import ConfigError
from maxdata.processes import Launch, join_launcher

_TASK_COUNT_VARIABLES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


def start_runtime(config: RuntimeConfig) -> None:
    """Call this before JAX touches a device. Later calls do nothing."""
    if config.hardware == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if config.jax_cache_dir:
        jax.config.update("jax_compilation_cache_dir", config.jax_cache_dir)
    if jax.distributed.is_initialized():
        return
    launch = join_launcher()
    if launch and launch.hosts > 1:
        _join_launch(launch, config)
    elif not launch and not config.skip_jax_distributed_system and _is_in_cluster(config):
        try:
            jax.distributed.initialize(initialization_timeout=config.jax_distributed_initialization_timeout)
        except ValueError as error:
            raise ConfigError(
                f"JAX cannot work out the cluster: {error}\nFor a single host, set skip_jax_distributed_system=true."
            ) from None


def find_devices(config: RuntimeConfig) -> list[Any]:
    platform = {"auto": None, "gpu_multiprocess": "gpu"}.get(config.hardware, config.hardware)
    try:
        devices = list(jax.devices(platform))
    except RuntimeError as error:
        extra = "tpu" if platform == "tpu" else "cuda"
        raise ConfigError(
            f"hardware={config.hardware}, but JAX finds no such device: {error}\n"
            f"Set hardware=cpu, or install maxdata[{extra}] on a machine that has one."
        ) from None
    if devices[0].platform == "cpu" and jax.process_count() > 1:
        # Only host 0 ever finds its step in the cache, and with JAX 0.12 the hosts then deadlock in it.
        jax.config.update("jax_enable_compilation_cache", False)
    return devices


def _is_in_cluster(config: RuntimeConfig) -> bool:
    """Asks only the environment: JAX's own detection may call a cloud service."""
    return (
        "JAX_COORDINATOR_ADDRESS" in os.environ
        or any(int(os.environ.get(variable, 1)) > 1 for variable in _TASK_COUNT_VARIABLES)
        or config.hardware == "gpu_multiprocess"
        or (config.hardware in ("auto", "tpu") and importlib.util.find_spec("libtpu") is not None and _has_tpu_chips())
    )


def _has_tpu_chips() -> bool:
    from jax._src import hardware_utils

    return bool(hardware_utils.num_available_tpu_chips_and_device_id()[0])


def _join_launch(launch: Launch, config: RuntimeConfig) -> None:
    from jax._src import xla_bridge
    from jaxlib import _jax

    first_gpu = launch.host * launch.devices_per_host
    jax.distributed.initialize(
        launch.coordinator,
        launch.hosts,
        launch.host,
        local_device_ids=list(range(first_gpu, first_gpu + launch.devices_per_host)),
        cluster_detection_method="deactivate",
        initialization_timeout=config.jax_distributed_initialization_timeout,
        coordinator_bind_address=launch.coordinator,
    )
    # By default the CPU collectives listen on the machine's public address.
    collectives = _jax.make_gloo_tcp_collectives(cluster.client(), hostname="127.0.0.1")
    factory = functools.partial(xla_bridge.make_cpu_client, collectives)
    xla_bridge.register_backend_factory("cpu", factory, priority=0, fail_quietly=False)
