"""What maxdata knows about kinds of device: compiler flags, peak speed and memory. docs/clusters.md has the sources."""

import importlib.util
import os
import re
from collections.abc import Sequence
from typing import Any

from jax._src import hardware_utils  # The flags must be set before JAX can be asked for its devices.

_OVERLAP_GATHERS = {"xla_enable_async_all_gather": "true", "xla_tpu_overlap_compute_collective_tc": "true"}
_OVERLAP_REDUCTIONS = {
    "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
    "xla_tpu_data_parallel_opt_different_sized_ops": "true",
}
_FUSE_GATHERS = {  # Recent compilers refuse these for all but v5e.
    "xla_tpu_enable_async_collective_fusion": "true",
    "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
    "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
}
_TPU_OPTIONS = {
    "v4": {"xla_enable_async_all_gather": "true"},
    "v5e": _OVERLAP_GATHERS | _OVERLAP_REDUCTIONS | _FUSE_GATHERS,
    "v5p": _OVERLAP_GATHERS | _OVERLAP_REDUCTIONS,
    "v6e": _OVERLAP_GATHERS | _OVERLAP_REDUCTIONS | {"xla_tpu_scoped_vmem_limit_kib": "98304"},
}
_GPU_OPTIONS = {"xla_gpu_enable_latency_hiding_scheduler": "true"}
_OWN_TPU_FLAG = re.compile(r"--xla_(?!tpu_use_enhanced_launch_barrier|dump_)")  # JAX itself adds the first.

_TPU_GENERATIONS = {
    "TPU v4": "v4",
    "TPU v5 lite": "v5e",
    "TPU v5e": "v5e",
    "TPU v5": "v5p",
    "TPU v5p": "v5p",
    "TPU v6 lite": "v6e",
    "TPU v6e": "v6e",
    "TPU7x": "tpu7x",
}
# Dense bfloat16 TFLOP/s of one JAX device, which is half a chip on TPU7x.
_TPU_PEAKS = {"v4": 275, "v5e": 197, "v5p": 459, "v6e": 920, "tpu7x": 1155}
_GPU_PEAKS = {  # The first that the device's name holds.
    "GB200": 2500,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "MI300X": 1307,
}


def attached_tpu() -> str | None:
    """The generation of this machine's TPU chips, if it has any and their library."""
    chips, version = hardware_utils.num_available_tpu_chips_and_device_id()
    return version.name if chips and version is not None and importlib.util.find_spec("libtpu") else None


def tpu_compiler_options(device_kind: str) -> dict[str, str]:
    """What a job on such TPUs compiles with: nothing of ours if LIBTPU_INIT_ARGS has the user's own flags."""
    return _tpu_options(_TPU_GENERATIONS.get(device_kind))


def set_default_flags() -> None:
    """Flags depend on each other, so none of ours is mixed into a set of the user's."""
    _add_flags("LIBTPU_INIT_ARGS", _tpu_options(attached_tpu()))
    if hardware_utils.has_visible_nvidia_gpu() and "--xla_gpu_" not in os.environ.get("XLA_FLAGS", ""):
        _add_flags("XLA_FLAGS", _GPU_OPTIONS)


def peak_teraflops(device_kind: str) -> float | None:
    if device_kind in _TPU_GENERATIONS:
        return _TPU_PEAKS[_TPU_GENERATIONS[device_kind]]
    peaks = (peak for name, peak in _GPU_PEAKS.items() if re.search(rf"\b{name}\b", device_kind))
    return None if "MIG" in device_kind else next(peaks, None)  # MIG is a part of a GPU.


def memory_metrics(devices: Sequence[Any]) -> dict[str, int]:
    """Of the fullest device. These are the allocator's counters, so no device is waited for. CPUs have none."""
    reports = [device.memory_stats() or {} for device in devices]
    fullest = max(reports, key=lambda report: report.get("peak_bytes_in_use", 0), default={})
    names = ("bytes_in_use", "peak_bytes_in_use", "bytes_limit")
    return {f"memory/{name}": fullest[name] for name in names if name in fullest}


def _tpu_options(generation: str | None) -> dict[str, str]:
    has_own_flags = _OWN_TPU_FLAG.search(os.environ.get("LIBTPU_INIT_ARGS", ""))
    return {} if has_own_flags else dict(_TPU_OPTIONS.get(generation or "", {}))


def _add_flags(variable: str, options: dict[str, str]) -> None:
    given = os.environ.get(variable, "").strip()
    if options and (not given or given.startswith("--")):  # XLA takes anything else for the name of a file of flags.
        os.environ[variable] = " ".join([given, *(f"--{name}={value}" for name, value in options.items())]).strip()
