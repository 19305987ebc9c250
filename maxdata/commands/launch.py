"""Run several real JAX processes on this machine, or print a job for Slurm, Kubernetes or a TPU VM.

maxdata launch --hosts 2 --devices-per-host 4 -- train base.yml steps=10
maxdata launch --hosts 2 -- my_loop.py
maxdata launch --slurm --hosts 4 --devices-per-host 8 -- train my-run.yml > job.sh
maxdata launch --jobset --hosts 4 --devices-per-host 8 --image IMAGE -- train my-run.yml > job.yml
maxdata launch --tpu-vm --name TPU --zone ZONE -- train my-run.yml > job.sh
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import time

from maxdata.commands import schedulers
from maxdata.errors import ConfigError
from maxdata.log import logger
from maxdata.processes import Launch
from maxdata.signals import ECHO_SECONDS, INTERRUPTED_STATUS

STDOUT_IS_DATA = True
_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_GRACE_SECONDS = 30  # For the others to end by themselves after one host has failed.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--hosts", type=int, default=1, metavar="N", help="processes or machines; default 1")
    parser.add_argument("--devices-per-host", type=int, metavar="M", help="devices of each; default 1 on this machine")
    schedulers.add_arguments(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="-- and a subcommand or a .py file, with arguments")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    devices = 1 if arguments.devices_per_host is None else arguments.devices_per_host
    if not command or min(arguments.hosts, devices) < 1:
        raise ConfigError("Give a command and counts of 1 or more, as in: maxdata launch --hosts 2 -- train base.yml")
    schedulers.check_options(arguments)
    python_arguments = command if command[0].endswith(".py") else ["-m", "maxdata", *command]
    if arguments.scheduler:
        sys.stdout.write(schedulers.describe_job(arguments, python_arguments))
        return 0
    coordinator = _free_loopback_address()
    hosts: list[subprocess.Popen[bytes]] = []

    interrupts: list[float] = []

    def forward(number: int, _: object) -> None:
        if number == signal.SIGINT and command[0] == "train":
            # A terminal sends Ctrl-C to the hosts too, which would take ours for the second one.
            interrupts.append(time.monotonic())
            number = signal.SIGKILL if interrupts[-1] > interrupts[0] + ECHO_SECONDS else signal.SIGTERM
        for host in hosts:
            host.send_signal(number)

    for number in _FORWARDED_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, forward)
    for index in range(arguments.hosts):
        launch = Launch(os.getpid(), coordinator, index, arguments.hosts, devices)
        environment = os.environ | launch.environment() | {"JAX_NUM_CPU_DEVICES": str(launch.devices_per_host)}
        hosts.append(subprocess.Popen([sys.executable, *python_arguments], env=environment))
    status = _wait(hosts)
    return INTERRUPTED_STATUS if interrupts and status == 128 + signal.SIGKILL else status


def _wait(hosts: list[subprocess.Popen[bytes]]) -> int:
    """The status of the first host to fail, or 0."""
    first_failure, deadline = 0, float("inf")
    while True:
        codes = [host.poll() for host in hosts]
        if not first_failure and any(codes):
            first_failure = next(filter(None, codes))
            # A host that was killed has told nobody, so there is nothing to wait for.
            deadline = time.monotonic() + (_GRACE_SECONDS if first_failure > 0 else 0)
        if None not in codes:
            break
        if time.monotonic() > deadline:
            for host in hosts:
                host.kill()
        time.sleep(0.05)
    if len(set(codes)) > 1:
        logger.error(f"The hosts ended differently: {codes} (a negative number is a signal).")
    return first_failure if first_failure >= 0 else 128 - first_failure


def _free_loopback_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
