"""MaxText's side of each row. Never run MaxText for a benchmark except through this file."""

import os
from pathlib import Path
from typing import Any
from unittest import mock

import probe

# MaxText must contact nothing. Set at import, so that it holds in its workers too.
os.environ.update(DECOUPLE_GCLOUD="TRUE", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", TPU_LOG_DIR="disabled")
os.environ.update(TPU_WORKER_HOSTNAMES="localhost", TPU_WORKER_ID="0", TPU_ACCELERATOR_TYPE="v5litepod-4")
os.environ.update(ALLOW_MULTIPLE_LIBTPU_LOAD="1")
OFFLINE = ["hardware=cpu", "skip_jax_distributed_system=true"] + [
    f"{key}=false"
    for key in (
        "enable_checkpoint_cloud_logger",
        "enable_gcp_goodput_metrics",
        "enable_gcp_step_deviation_metrics",
        "enable_goodput_recording",
        "enable_pathways_goodput",
        "enable_wandb",
        "gcs_metrics",
        "managed_mldiagnostics",
        "managed_mldiagnostics_on_demand_profiling",
        "monitor_goodput",
        "monitor_step_time_deviation",
        "report_heartbeat_metric_for_gcp_monitoring",
        "report_performance_metric_for_gcp_monitoring",
        "save_config_to_gcs",
        "use_vertex_tensorboard",
    )
]

import maxtext  # noqa: E402
from maxtext.input_pipeline import multihost_dataloading  # noqa: E402

# The original kills every orphaned multiprocessing process on the machine, whoever started it.
assert hasattr(multihost_dataloading, "_cleanup_orphaned_multiprocessing_processes"), "Find where the clean-up went."
multihost_dataloading._cleanup_orphaned_multiprocessing_processes = lambda: None


def command_line(settings: list[str]) -> list[str]:
    from absl import flags

    flags.FLAGS.mark_as_parsed()  # As its commands do; Grain's workers read them.
    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    return ["", str(base), "log_config=false", "jax_cache_dir=", *settings, *OFFLINE]


def epoch(settings: list[str]) -> None:
    import jax
    from maxtext.configs import pyconfig
    from maxtext.input_pipeline.grain_data_processing import make_grain_train_iterator

    config = pyconfig.initialize(command_line(settings))
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    probe.read_epoch(lambda: make_grain_train_iterator(config, mesh, [0]), probe.batch_fields)
    probe.report_versions("maxtext", "jax", "grain", "sentencepiece")


def train(settings: list[str]) -> None:
    from absl import logging
    from maxtext.trainers.pre_train import train
    from maxtext.utils import max_utils

    count = max_utils.calculate_num_params_from_pytree

    def count_and_report(parameters: Any) -> int:  # Its log rounds the count to millions.
        probe.report(parameters=int(count(parameters)))
        return count(parameters)

    max_utils.calculate_num_params_from_pytree = count_and_report
    logging.set_verbosity(logging.INFO)
    probe.watch_training(logging.get_absl_logger())
    train.main(command_line(settings))
    probe.report_versions("maxtext", "jax")


def compile_ahead(settings: list[str]) -> None:
    """Leaves the program's text in $PROGRAM. With $GPU, it compiles for 8 stand-ins of that description."""
    import jax
    from flax import nnx
    from jax._src.cudnn import fused_attention_stablehlo as cudnn
    from jax.experimental import topologies
    from maxtext.trainers.pre_train import train_compile
    from maxtext.utils import maxtext_utils

    compile_step = train_compile.jit_and_compile

    def compile_and_report(*arguments: Any) -> Any:
        _, (state, _), _, mesh, *_, config, _ = arguments
        compiled = compile_step(*arguments)
        Path(os.environ["PROGRAM"]).write_text(compiled.as_text())
        sizes = compiled.memory_analysis()
        temporaries = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        probe.report(
            temporary_bytes=temporaries,
            memory_bytes=temporaries + sizes.argument_size_in_bytes + sizes.generated_code_size_in_bytes,
            parameters=sum(leaf.size for leaf in jax.tree.leaves(nnx.filter_state(state["model"], nnx.Param))),
            flops_per_step=maxtext_utils.calculate_tflops_training_per_device(config, log=False)[0] * 1e12 * mesh.size,
        )
        return compiled

    train_compile.jit_and_compile = compile_and_report
    if gpu := os.environ.get("GPU"):  # MaxText itself would need a real one.
        devices = topologies.get_topology_desc("", "cuda", target_config=gpu, topology="1x1x8").devices
        train_compile.get_topology_mesh = mock.patch("jax.devices", lambda: devices)(train_compile.get_topology_mesh)
        cudnn.check_cudnn_version = lambda: 91000  # These three would ask the CPU.
        cudnn.check_compute_capability = lambda least: float(least) <= 9
        cudnn.is_cuda_compute_capability_equal = lambda capability: capability == "9.0"
    try:
        train_compile.main(command_line(settings))
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        probe.report(refusal=str(error).splitlines()[0])
    probe.report_versions("maxtext", "jax", *([] if gpu else ["libtpu"]))


if __name__ == "__main__":
    probe.main(epoch=epoch, train=train, compile=compile_ahead)
