"""A script that runs the command on a Cloud TPU through gcloud."""

import argparse

from maxdata.commands.schedulers.shell import quoted
from maxdata.errors import ConfigError

OPTIONS = {
    "--zone": ("ZONE", "the TPU's zone"),
    "--spot": ("TYPE:RUNTIME", "create the TPU when it is missing or preempted, as in v6e-16:v2-alpha-tpuv6e"),
    "--setup": ("COMMAND", "a shell command that each worker runs before every start, to install maxdata"),
}

_SCRIPT = """\
#!/bin/bash
# Run this on a machine that stays up and has gcloud.
tpu() {{ gcloud compute tpus tpu-vm "$1" {name} {zone} --quiet "${{@:2}}"; }}
state() {{ tpu describe --format='value(state)'; }}
log=$(mktemp) && trap 'rm -f "$log"' EXIT
restarts=0
while true; do
  case $(state) in
    READY) ;;
    CREATING | STARTING | RESTARTING | REPAIRING | STOPPING | DELETING) sleep 30; continue ;;
{recreation}    *) echo "The TPU {name} is not ready to run." >&2; exit 1 ;;
  esac
  # gcloud's own status does not tell a lost connection from a failed command, so each worker reports its own.
  tpu ssh --worker=all {command} | tee "$log"
  connection=${{PIPESTATUS[0]}}
  statuses=$(grep -ao 'maxdata-exit-status=[0-9]\\+' "$log" | cut -d= -f2 | sort -u)
  [[ $connection == 0 && $statuses == 0 ]] && exit 0
  grep -qx 2 <<<"$statuses" && exit 2
  sleep 30
  if [[ $statuses != 143 && $(state) == READY ]]; then
    ((restarts++ < {max_restarts})) || exit 1
  fi
done
"""
_RECREATION = """\
    PREEMPTED) tpu delete || sleep 30; continue ;;
    "") tpu create --spot {} || sleep 60; continue ;;
"""


def describe(name: str, python_arguments: list[str], options: argparse.Namespace) -> str:
    if not options.zone:
        raise ConfigError("--tpu-vm needs the TPU's --zone, such as us-east5-b.")
    recreation = ""
    if options.spot:
        kind, _, runtime = options.spot.partition(":")
        if not kind or not runtime:
            raise ConfigError("--spot takes an accelerator type and a runtime version, as in v6e-16:v2-alpha-tpuv6e.")
        recreation = _RECREATION.format(quoted(f"--accelerator-type={kind}", f"--version={runtime}"))
    setup = f"eval {quoted(options.setup)} && " if options.setup else ""
    # A trainer that has outlived its connection still holds the chips, so the next one waits for it.
    command = quoted("flock", "--no-fork", f".maxdata-{name}.lock", "python3", *python_arguments)
    return _SCRIPT.format(
        name=name,
        zone=quoted(f"--zone={options.zone}"),
        recreation=recreation,
        command=quoted(f"--command={setup}{command}; echo maxdata-exit-status=$?"),
        max_restarts=options.max_restarts,
    )
