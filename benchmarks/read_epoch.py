"""Reads one epoch onto the device with maxdata or MaxText, and prints its figures as JSON.

data.py runs this, each time in a new process of that side's own environment: read_epoch.py SIDE key=value ...
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# MaxText must contact nothing. Set at import, so that it holds in its workers too.
os.environ.update(DECOUPLE_GCLOUD="TRUE", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
OFFLINE = ["hardware=cpu", "skip_jax_distributed_system=true"] + [
    f"{key}=false"
    for key in (
        "enable_checkpoint_cloud_logger",
        "enable_gcp_goodput_metrics",
        "enable_gcp_step_deviation_metrics",
        "enable_goodput_recording",
        "enable_pathways_goodput",
        "gcs_metrics",
        "managed_mldiagnostics",
        "monitor_goodput",
        "monitor_step_time_deviation",
        "report_heartbeat_metric_for_gcp_monitoring",
        "report_performance_metric_for_gcp_monitoring",
        "save_config_to_gcs",
        "use_vertex_tensorboard",
    )
]

if sys.argv[1] == "maxtext":
    from maxtext.input_pipeline import multihost_dataloading

    # The original kills every orphaned multiprocessing process on the machine, whoever started it.
    multihost_dataloading._cleanup_orphaned_multiprocessing_processes = lambda: None


def maxtext_loader(overrides: list[str]) -> Callable[[], Iterator[Any]]:
    import jax
    import maxtext
    from absl import flags
    from maxtext.configs import pyconfig
    from maxtext.input_pipeline.grain_data_processing import make_grain_train_iterator

    flags.FLAGS.mark_as_parsed()  # As its trainer does; Grain's workers read them.
    base = Path(maxtext.__file__).parent / "configs" / "base.yml"
    config = pyconfig.initialize(["", str(base), *OFFLINE, "log_config=false", "jax_cache_dir=", *overrides])
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    return lambda: make_grain_train_iterator(config, mesh, [0])


def maxdata_loader(overrides: list[str]) -> Callable[[], Iterator[Any]]:
    from maxdata import create_data_iterator, create_mesh, load_config

    config = load_config("base.yml", *OFFLINE, *overrides)
    mesh = create_mesh(config)
    return lambda: create_data_iterator(config, mesh)


def main() -> None:
    import numpy as np

    create = {"maxtext": maxtext_loader, "maxdata": maxdata_loader}[sys.argv[1]](sys.argv[2:])
    started = time.perf_counter()
    batches = create()
    first_batch_seconds = 0.0
    targets = places = 0
    while (batch := next(batches, None)) is not None:
        targets += int(np.count_nonzero(np.asarray(batch["targets_segmentation"])))
        places += batch["inputs"].size
        seconds = time.perf_counter() - started
        first_batch_seconds = first_batch_seconds or seconds
    print(json.dumps({"targets": targets, "places": places, "seconds": seconds, "first_batch": first_batch_seconds}))


if __name__ == "__main__":
    main()
