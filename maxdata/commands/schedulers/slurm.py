"""A script for sbatch."""

import argparse
import os
import sys
from typing import Any

from maxdata.commands.schedulers.shell import quoted

OPTIONS: dict[str, dict[str, Any]] = {}

# --exclusive gives all of a node's cores, but only the site's default memory. --mem=0 gives all of that too.
_SCRIPT = """\
#!/bin/bash
# Submit with: sbatch --partition=... --time=... THIS_FILE
#SBATCH --job-name={name}
#SBATCH --output={name}-%j.log
#SBATCH --open-mode=append
#SBATCH --nodes={hosts}
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=TERM@{grace_seconds}
{gpus}
cd {folder} || exit 2
trap : TERM  # The job ends with this shell, so it must outlast the save.
for ((restarts = 0; ; restarts++)); do
  srun --kill-on-bad-exit=0 --wait=60 {command}
  status=$?
  ((status == 0 || status == 2)) && exit $status
  # A cancelled job must not come back, and Slurm itself requeues one that it has taken away.
  state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)
  [[ ${{state:-RUNNING}} == RUNNING ]] || exit $status
  if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
    exit $status
  fi
  ((restarts < {max_restarts})) || exit $status
  echo "The job ended with status $status, and starts again." >&2
done
"""


def describe(name: str, python_arguments: list[str], options: argparse.Namespace) -> str:
    return _SCRIPT.format(
        name=name,
        hosts=options.hosts,
        grace_seconds=options.grace_seconds,
        gpus=f"#SBATCH --gpus-per-node={options.devices_per_host}\n" if options.devices_per_host else "",
        folder=quoted(os.getcwd()),
        command=quoted(sys.executable, *python_arguments),
        max_restarts=options.max_restarts,
    )
