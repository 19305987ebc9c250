"""The schema's sections for starting a job and watching it."""

from typing import Literal

from maxdata.config.section import Count, Index, Section, key


class RuntimeConfig(Section):
    """Runtime"""

    hardware: Literal["auto", "cpu", "gpu", "gpu_multiprocess", "tpu"] = key("The devices to use.", "auto")
    skip_jax_distributed_system: bool = key("Do not look for a cluster. `maxdata launch` still forms one.", False)
    jax_distributed_initialization_timeout: Count = key("Seconds that hosts wait for each other.", 300)
    jax_cache_dir: str = key("Where JAX keeps compiled programs. Not used by several CPU hosts.", "")


class ObservingConfig(Section):
    """Observing"""

    profiler: Literal["", "xplane"] = key("`xplane` records a trace of some steps.", "")
    skip_first_n_steps_for_profiler: Index = key("Steps of a launch before the trace starts.", 1)
    profiler_steps: Count = key("Steps in the trace.", 5)
    upload_all_profiler_results: bool = key("Trace every host, not only host 0.", False)
    enable_wandb: bool = key("Send the metrics to Weights & Biases. Needs `maxdata[wandb]`.", False)
    wandb_project_name: str = key("Its project.", "maxdata")
    wandb_run_name: str = key("Its name for the run. Unset: `run_name`.", "")
