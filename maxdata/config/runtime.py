"""The schema's sections for starting a job and watching it."""

from typing import Literal

from maxdata.config.section import Count, Index, Positive, Section, key


class RuntimeConfig(Section):
    """Runtime"""

    hardware: Literal["auto", "cpu", "gpu", "gpu_multiprocess", "tpu"] = key("The devices to use.", "auto")
    skip_jax_distributed_system: bool = key("Do not look for a cluster. `maxdata launch` still forms one.", False)
    jax_distributed_initialization_timeout: Count = key("Seconds that hosts wait for each other.", 300)
    jax_cache_dir: str = key("Where compiled programs are kept. Unset: `.jax_cache` in `base_output_directory`.", "")
    # These describe one launch. Saved with the run, they would make later commands wait for its hosts.
    coordinator_address: str = key("Host 0's `name:port`. Unset: from the scheduler. Never saved.", "", repr=False)
    num_hosts: Count | None = key("Processes in the job. Unset: from the scheduler. Never saved.", None, repr=False)
    host_index: Index | None = key("Which of them this is, from 0. Never saved.", None, repr=False)


class ObservingConfig(Section):
    """Observing"""

    peak_tflops_per_device: Positive | None = key("The peak behind `perf/mfu`. Unset: from a table of devices.", None)
    profiler: Literal["", "xplane"] = key("`xplane` records a trace of some steps.", "")
    skip_first_n_steps_for_profiler: Index = key("Steps of a launch before the trace starts.", 1)
    profiler_steps: Count = key("Steps in the trace.", 5)
    upload_all_profiler_results: bool = key("Trace every host, not only host 0.", False)
    enable_wandb: bool = key("Send the metrics to Weights & Biases. Needs `maxdata[wandb]`.", False)
    wandb_project_name: str = key("Its project.", "maxdata")
    wandb_run_name: str = key("Its name for the run. Unset: `run_name`.", "")
