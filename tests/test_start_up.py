"""What a process makes of its environment. jobs/test_clusters.py forms real clusters."""

import collections
import dataclasses
import importlib.util
import os
import sys
import types

import jax
import numpy as np
import pytest
from jax._src import hardware_utils
from jax._src.clusters import K8sCluster

from helpers import read_documents, run, write_jsonl
from maxdata import ConfigError, create_mesh, load_config
from maxdata.config import to_yaml
from maxdata.distributed import hardware
from maxdata.distributed.discovery import Membership, find_membership
from maxdata.distributed.mesh import arrange_devices
from maxdata.distributed.runtime import start_runtime

POD = "KUBERNETES_SERVICE_HOST=127.0.0.1"
MAXTEXT = "JAX_COORDINATOR_IP=head JAX_COORDINATOR_PORT=99 NNODES=4"
OPEN_MPI = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_SIZE=1 OMPI_COMM_WORLD_LOCAL_RANK=0"
SLURM = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3"


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": "/nowhere"})


def config_with(settings):
    """Names in capitals go into the environment."""
    os.environ.update(word.split("=", 1) for word in settings.split() if word[0].isupper())
    return load_config("base.yml", *(word for word in settings.split() if word[0].islower()))


def membership(settings):
    return find_membership(config_with(settings).runtime)


def install(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(importlib.util.spec_from_loader(name, None)))


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "hardware=tpu",
        "SLURM_JOB_ID=1 SLURM_NTASKS=8 SLURM_PROCID=0",  # A batch script, without srun.
        "SLURM_STEP_NUM_TASKS=1 hardware=gpu_multiprocess",
        f"{SLURM} OMPI_COMM_WORLD_SIZE=1",
        f"{SLURM} num_hosts=1",
        f"{SLURM} skip_jax_distributed_system=true",
        POD,
        f"{POD} JOB_COMPLETION_INDEX=0",
        "JAX_COORDINATOR_ADDRESS=head:99 NNODES=1 JOB_COMPLETION_INDEX=0",
        "NNODES=4 NODE_RANK=1",
    ],
)
def test_a_host_on_its_own_waits_for_nobody(settings):
    assert membership(settings) is None


@pytest.mark.parametrize(
    ("settings", "coordinator", "detection"),
    [
        ("coordinator_address=head:99 num_hosts=4 host_index=3", "head:99", "deactivate"),
        (f"{MAXTEXT} NODE_RANK=3", "head:99", "deactivate"),
        (f"{MAXTEXT} NODE_RANK=0 host_index=3", "head:99", "deactivate"),
        (f"{POD} JAX_COORDINATOR_ADDRESS=head:99 NNODES=4 JOB_COMPLETION_INDEX=3", "head:99", "deactivate"),
        (f"{SLURM} JAX_COORDINATOR_ADDRESS=head:99 NNODES=2 NODE_RANK=1", "head:99", "deactivate"),
        (SLURM, None, "slurm"),
        (f"{OPEN_MPI} OMPI_MCA_orte_hnp_uri=x SLURM_STEP_NUM_TASKS=2", None, "ompi"),
        (f"{OPEN_MPI} coordinator_address=[::1]:99", "[::1]:99", "deactivate"),
    ],
)
def test_a_host_finds_its_place(settings, coordinator, detection):
    assert dataclasses.replace(membership(settings), gpus=None) == Membership(coordinator, 4, 3, None, detection)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("coordinator_address=head:99", "lack num_hosts and host_index"),
        ("num_hosts=2 host_index=0", "lack coordinator_address"),
        ("coordinator_address=head num_hosts=2 host_index=0", "not a name and a port"),
        ("JAX_COORDINATOR_IP=head NNODES=2 NODE_RANK=0", "JAX_COORDINATOR_PORT"),
        (f"{MAXTEXT} NODE_RANK=4", "host 4 of 4"),
        (f"{MAXTEXT} NODE_RANK=one", "NODE_RANK is 'one'"),
        (OPEN_MPI, "Install mpi4py, or set coordinator_address"),
        (f"{POD} JOB_COMPLETION_INDEX=1", r"jax\[k8s\]"),
    ],
)
def test_half_a_cluster_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        membership(settings)


@pytest.mark.parametrize(("pods", "expected"), [(1, None), (2, Membership())])
def test_an_indexed_job_is_a_cluster_only_with_several_pods(monkeypatch, pods, expected):
    install(monkeypatch, "kubernetes")
    monkeypatch.setattr(K8sCluster, "is_env_present", lambda: True)
    monkeypatch.setattr(K8sCluster, "_job", lambda: types.SimpleNamespace(spec=types.SimpleNamespace(parallelism=pods)))
    assert membership(f"{POD} JOB_COMPLETION_INDEX=0") == expected


@pytest.mark.parametrize(
    ("settings", "gpus"),
    [
        ("SLURM_STEP_NUM_NODES=4 SLURM_LOCALID=0", []),
        ("SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=1", [2, 3]),
        ("SLURM_STEP_NUM_NODES=1 SLURM_LOCALID=3", [3]),
        ("SLURM_STEP_NUM_NODES=1 SLURM_LOCALID=3 CUDA_VISIBLE_DEVICES=7", []),
        ("SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=1 SLURM_GPUS_PER_TASK=4", []),
        ("SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=1 SLURM_GPUS_PER_TASK=2 SLURM_GPU_BIND=none", [2, 3]),
        ("SLURM_STEP_NUM_NODES=2 SLURM_LOCALID=1 JAX_LOCAL_DEVICE_IDS=1", None),
    ],
)
def test_the_tasks_of_a_machine_use_all_its_gpus(settings, gpus):
    assert membership(f"{SLURM} CUDA_VISIBLE_DEVICES=4,5,6,7 {settings}").gpus == gpus


def test_jax_gets_the_timeouts_and_the_run_does_not_keep_the_cluster(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *place, **options: calls.append((place, options)))
    config = config_with("coordinator_address=head:99 num_hosts=4 host_index=3 host_timeout_seconds=6.5")
    start_runtime(config)
    [(place, options)] = calls
    assert (place, options["heartbeat_timeout_seconds"]) == (("head:99", 4, 3), 73)
    assert to_yaml(config) == to_yaml(config_with("host_timeout_seconds=6.5"))


@pytest.fixture
def tpu_chips(monkeypatch):
    install(monkeypatch, "libtpu")
    chips = (4, hardware_utils.TpuVersion.v5e)
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: chips)


def test_tpus_are_left_to_jax(tpu_chips):
    assert membership("") == Membership()
    assert membership("hardware=cpu") is None


def test_a_tpu_gets_the_flags_that_compile_uses_unless_the_user_has_some(tpu_chips):
    options = hardware.tpu_compiler_options("TPU v5 lite")
    os.environ["LIBTPU_INIT_ARGS"] = " --xla_tpu_use_enhanced_launch_barrier=true"  # As importing JAX leaves it.
    hardware.set_default_flags()
    hardware.set_default_flags()
    assert options
    assert os.environ["LIBTPU_INIT_ARGS"].split()[1:] == [f"--{name}={value}" for name, value in options.items()]

    os.environ["LIBTPU_INIT_ARGS"] = own = "--xla_tpu_scoped_vmem_limit_kib=1"
    hardware.set_default_flags()
    assert (os.environ["LIBTPU_INIT_ARGS"], hardware.tpu_compiler_options("TPU v5 lite")) == (own, {})


@pytest.mark.parametrize(("given", "added"), [("", 1), ("--xla_dump_to=x", 1), ("--xla_gpu_x=1", 0), ("flags.txt", 0)])
def test_a_gpu_gets_flags_that_xla_knows_unless_the_user_has_some(monkeypatch, given, added):
    monkeypatch.setattr(hardware_utils, "has_visible_nvidia_gpu", lambda: True)
    os.environ["XLA_FLAGS"] = given
    hardware.set_default_flags()
    flags = os.environ["XLA_FLAGS"].removeprefix(given).split()
    assert len(flags) == added
    jax.jit(abs).lower(1).compile({flag[2:].split("=")[0]: True for flag in flags})  # Refuses an unknown name.


def test_compiled_programs_are_kept_by_default_and_are_no_data():
    before = jax.config.jax_compilation_cache_dir
    try:
        for from_environment, settings, expected in [
            (None, "base_output_directory=.", os.path.abspath(".jax_cache")),
            ("/theirs", "", "/theirs"),
            ("/theirs", "jax_cache_dir=/mine", "/mine"),
        ]:
            jax.config.update("jax_compilation_cache_dir", from_environment)
            create_mesh(config_with(settings))
            assert jax.config.jax_compilation_cache_dir == expected
    finally:
        jax.config.update("jax_compilation_cache_dir", before)
    write_jsonl(".jax_cache/step.jsonl", ["compiled"])
    write_jsonl("a.jsonl", ["text"])
    assert len(read_documents(".")) == len(read_documents("**/*")) == 1


def test_several_cpu_devices_take_no_program_from_the_cache():
    """They could deadlock in it."""
    script = "import jax, maxdata; maxdata.create_mesh(maxdata.load_config()); jax.jit(lambda x: x + 1)(1)"
    for devices in ("1", "2"):
        settings = {"JAX_NUM_CPU_DEVICES": devices, "JAX_COMPILATION_CACHE_DIR": os.path.abspath(devices)}
        run(
            [sys.executable, "-c", script],
            env=os.environ | settings | {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"},
        )
    assert os.listdir("1")
    assert not os.path.exists("2") or not os.listdir("2")


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    slice_index: int
    process_index: int
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100 80GB HBM3"


@pytest.mark.parametrize(
    ("settings", "sizes", "crossing"),
    [
        ("", {"data": 4, "fsdp": 4}, {"data"}),
        ("dcn_data_parallelism=1 dcn_fsdp_parallelism=-1 ici_tensor_parallelism=2", {"fsdp": 8, "tensor": 2}, {"fsdp"}),
        ("dcn_fsdp_parallelism=2 ici_tensor_parallelism=4", {"data": 2, "fsdp": 2, "tensor": 4}, {"data", "fsdp"}),
    ],
)
def test_only_dcn_axes_cross_slices(settings, sizes, crossing):
    devices = [Device(id, id % 4, id % 8) for id in range(16)]
    mesh = arrange_devices(config_with(settings).mesh, devices)
    slices = np.vectorize(lambda device: device.slice_index)(mesh.devices)
    assert {axis: size for axis, size in mesh.shape.items() if size > 1} == sizes
    assert {axis for at, axis in enumerate(mesh.axis_names) if np.diff(slices, axis=at).any()} == crossing
    assert collections.Counter(mesh.devices.flat) == collections.Counter(devices)


@pytest.mark.parametrize(
    ("settings", "count", "message"),
    [("ici_fsdp_parallelism=8", 8, r"4 devices per slice; the dcn_\* keys span the 2"), ("", 6, r"have \[4, 2\]")],
)
def test_a_mesh_that_does_not_fit_the_slices_is_refused(settings, count, message):
    with pytest.raises(ConfigError, match=message):
        arrange_devices(config_with(settings).mesh, [Device(id, id // 4, id // 4) for id in range(count)])
