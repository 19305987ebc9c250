"""The rows from the TPU compiler, which runs here without a TPU: memory per chip, and bytes in collectives."""

import functools
import os
import sys

from processes import Figures
from training import require_same_model
from workspace import Workspace

from maxdata.distributed.hardware import tpu_compiler_options
from maxdata.training.collectives import count_collectives

CASE = ["model_name=llama3.1-8b", "max_target_length=8192", "per_device_batch_size=1", "remat_policy=full"]
CASE += ["compile_topology=v5e-256", "compile_topology_num_slices=1", "dtype=bfloat16", "weight_dtype=float32"]
CASE += ["attention=flash", "run_name=bench"]
MAXTEXT_CANDIDATES = [["num_vocab_tiling=1"], ["num_vocab_tiling=8"]]


def collective_bytes(figures: Figures) -> int:
    return sum(kind["bytes"] for kind in figures["collectives"].values())


def _maxtext(work: Workspace, settings: list[str]) -> Figures:
    with work.scratch() as scratch:
        program, output = scratch / "program.txt", f"base_output_directory={scratch}"
        (figures,) = work.run(work.job("maxtext", "compile", [*settings, output], PROGRAM=str(program)))
        if "refusal" in figures:
            return figures
        program.replace(kept := work.folder / "maxtext-tpu-program.txt")
    return figures | {"collectives": count_collectives(kept.read_text())}


@functools.cache
def compiled(work: Workspace) -> tuple[Figures, list[Figures]]:
    """Ours, and each of MaxText's that fits. Both get the same compiler flags."""
    flags = " ".join(f"--{name}={value}" for name, value in tpu_compiler_options("TPU v5e").items())
    trials = []
    for index, candidate in enumerate(MAXTEXT_CANDIDATES):
        settings = [*CASE, *candidate, f"compile_xla_flags={flags}"]
        trials.append(work.remembered(f"tpu-{index}", settings, functools.partial(_maxtext, work, settings)))
        work.versions.setdefault("maxtext", {}).update(trials[-1]["versions"])
    if not (fitting := [trial for trial in trials if "refusal" not in trial]):
        sys.exit(f"MaxText's step does not fit, so there is nothing to compare: {trials[-1]['refusal']}")
    path = os.pathsep.join(filter(None, [str(work.libtpu), os.environ.get("PYTHONPATH")]))
    (ours,) = work.run(work.job("maxdata", "compile", CASE, PYTHONPATH=path))
    for theirs in fitting:
        require_same_model(ours, theirs)
    return ours, fitting
