"""A script that runs the command on a Cloud TPU through gcloud."""

import argparse
import re
from typing import Any

from maxdata.commands.schedulers.shell import quoted
from maxdata.errors import ConfigError

OPTIONS: dict[str, dict[str, Any]] = {
    "--zone": {"metavar": "ZONE", "help": "the TPU's zone"},
    "--spot": {
        "metavar": "TYPE:RUNTIME",
        "help": "create the TPU when it is missing or lost, as in v6e-16:v2-alpha-tpuv6e",
    },
    "--python": {
        "metavar": "VERSION",
        "help": "give each worker this Python, such as 3.12, since the 3.10 of Google's images is too old",
    },
    "--setup": {
        "metavar": "COMMAND",
        "help": "a shell command that each worker runs before every start, to install maxdata",
    },
}
_OLDEST_PYTHON = 11

_SCRIPT = """\
#!/bin/bash
# Run this on a machine that stays up and has gcloud.
tpu() {{ gcloud compute tpus tpu-vm "$1" {name} {zone} --quiet "${{@:2}}"; }}
look() {{
  read -r state health < <(tpu describe --format='value(state,health)')
  [[ $state == READY && $health == UNHEALTHY_MAINTENANCE ]] && state=MAINTENANCE
  [[ $state ]] && is_known=1
}}
give_up() {{ echo "The TPU {name} cannot run: its state is ${{state:-not known}}." >&2; exit 1; }}
log=$(mktemp) && trap 'rm -f "$log"' EXIT
restarts=0 doubts=0 is_known=0
while true; do
  look
  case $state in
    READY) doubts=0 ;;
    CREATING | STARTING | RESTARTING | REIMAGING | REPAIRING | MAINTENANCE) sleep 30; continue ;;
    STOPPING | DELETING | HIDING | HIDDEN | UNHIDING) sleep 30; continue ;;
{absence}    *) give_up ;;
  esac
  # gcloud's own status does not tell a lost connection from a failed command, so each worker reports its own.
  tpu ssh --worker=all {command} | tee "$log"
  connection=${{PIPESTATUS[0]}}
  statuses=$(grep -ao 'maxdata-exit-status=[0-9]\\+' "$log" | cut -d= -f2 | sort -u)
  [[ $connection == 0 && $statuses == 0 ]] && exit 0
  grep -qx 2 <<<"$statuses" && exit 2
  sleep 30
  if [[ $statuses != 143 ]]; then
    look
    [[ $state != READY ]] || ((restarts++ < {max_restarts})) || exit 1
  fi
done
"""
_WAITING = """\
    # There is no state while Google's API is down.
    "" | UNKNOWN) ((is_known && doubts++ < 60)) || give_up; sleep 30; continue ;;
"""
_RECREATION = """\
    PREEMPTED | TERMINATED | UNKNOWN) tpu delete || sleep 30; continue ;;
    # Maintenance sends SIGTERM only with --autocheckpoint-enabled, which is a flag of gcloud alpha.
    "") gcloud alpha compute tpus tpu-vm create {} || sleep 60; continue ;;
"""
# pip comes last into the environment, so one that has it is whole. --target leaves the system's packages alone.
_ENVIRONMENT = (
    "{{ test -x {folder}/bin/pip || {{ python3 -m pip install --quiet --upgrade --target .maxdata-uv uv"
    " && .maxdata-uv/bin/uv venv --seed --clear --python {version} {folder}; }}; }} && . {folder}/bin/activate"
)


def describe(name: str, python_arguments: list[str], options: argparse.Namespace) -> str:
    if not options.zone:
        raise ConfigError("--tpu-vm needs the TPU's --zone, such as us-east5-b.")
    zone, absence = f"--zone={options.zone}", _WAITING
    if options.spot:
        kind, _, runtime = options.spot.partition(":")
        if not kind or not runtime:
            raise ConfigError("--spot takes an accelerator type and a runtime version, as in v6e-16:v2-alpha-tpuv6e.")
        flags = ["--quiet", "--spot", "--autocheckpoint-enabled", f"--accelerator-type={kind}", f"--version={runtime}"]
        absence = _RECREATION.format(quoted(name, zone, *flags))
    # A trainer that has outlived its connection still holds the chips, so the next one waits for it.
    command = quoted("flock", "--no-fork", f".maxdata-{name}.lock", "python3", *python_arguments)
    if preparation := _preparation(options):  # pip and uv exit 2 on a lost connection, which is no final mistake.
        command = f"if {preparation}; then {command}; else false; fi"
    return _SCRIPT.format(
        name=name,
        zone=quoted(zone),
        absence=absence,
        command=quoted(f"--command={command}; echo maxdata-exit-status=$?"),
        max_restarts=options.max_restarts,
    )


def _preparation(options: argparse.Namespace) -> str:
    steps = []
    if options.python is not None:
        match = re.fullmatch(r"3\.([0-9]{1,2})(\.[0-9]{1,2})?", options.python)
        if not match or int(match[1]) < _OLDEST_PYTHON:
            raise ConfigError(f"--python takes a version from 3.{_OLDEST_PYTHON} on, such as 3.12.")
        steps.append(_ENVIRONMENT.format(version=options.python, folder=f".maxdata-python-{options.python}"))
    if options.setup:
        steps.append(f"eval {quoted(options.setup)}")
    return " && ".join(steps)
