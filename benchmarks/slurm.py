"""Runs the script of `maxdata launch --slurm` on a real Slurm of one node, with two tasks. Exits 1 on any difference.

python benchmarks/slurm.py
GRACE_TIME=60 python benchmarks/slurm.py  # Slurm then warns a job before it preempts it.

It needs root, and Debian's slurmctld, slurmd, slurm-client and munge. The daemons live in network and process
namespaces of their own, so nothing reaches them and nothing is left. It takes about five minutes.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

SLURM_CONF = """
ClusterName=drill
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
MpiDefault=none
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES GraceTime={grace_seconds}
PartitionName=high Nodes=ALL PriorityTier=2
"""
ODD_NAME = 'it\'s $(touch injected) 100%j "b"'
SETTINGS = (  # noqa: SIM905
    "base_emb_dim=32 base_mlp_dim=64 base_num_decoder_layers=1 max_target_length=32 global_batch_size=8 hardware=cpu "
    "checkpoint_period=100000 learning_rate_schedule_steps=100 base_output_directory=out grain_worker_count=1"
).split()
MAXDATA = [sys.executable, "-m", "maxdata"]


def output(*command: str, **options: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


def wait_until(what: str, condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 400
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Never seen: {what}\n{log()[-4000:]}")
        time.sleep(0.5)
    print(f"Seen: {what}", flush=True)


def start_slurm(folder: Path) -> None:
    output("ip", "link", "set", "lo", "up")
    output("ip", "address", "add", "192.0.2.1/32", "dev", "lo")  # Slurm resolves no name with only 127.0.0.1.
    host, grace_seconds = socket.gethostname().split(".")[0], os.environ.get("GRACE_TIME", "0")
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=folder, grace_seconds=grace_seconds))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    output("mungekey", f"--keyfile={folder}/munge.key")
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "log", "seed")]
    output("munged", "--force", f"--socket={folder}/munge.socket", *files)
    for daemon in ("slurmctld", "slurmd"):
        subprocess.Popen([daemon, "-D"], stdout=(folder / f"{daemon}.txt").open("w"), stderr=subprocess.STDOUT)
    wait_until("an idle node", lambda: "idle" in output("sinfo"))


def submit(*settings: str) -> str:
    script = output(*MAXDATA, "launch", "--slurm", "--grace-seconds=60", "--", "train", *SETTINGS, *settings)
    return output("sbatch", "--parsable", "--ntasks-per-node=2", input=script + "\n")


def field(job: str, name: str) -> str:
    return output("scontrol", "show", "job", job).split(f" {name}=")[1].split()[0]


def log() -> str:
    return "".join(path.read_text() for path in sorted(Path().glob("*.log")) if path.stem != "munge")


def digests(run: str) -> list[tuple[int, str]]:
    lines = Path("out", run, "metrics.jsonl").read_text().split("\n")[:-1]
    return [(entry["step"], entry["data/batch_digest"]) for entry in map(json.loads, lines)]


def wait_for_steps(start: int) -> None:
    def is_training() -> bool:
        launches = log().split("Run folder:")[1:]
        return len(launches) == start and launches[-1].count("completed step") > 5

    wait_until(f"steps on start {start}", is_training)


def kill_one_task() -> None:
    for process in psutil.process_iter():  # Only this drill's processes are in its namespace.
        with contextlib.suppress(psutil.Error):
            if process.environ().get("SLURM_PROCID") == "1" and "train" in process.cmdline():
                return process.send_signal(signal.SIGKILL)
    sys.exit("Task 1 is not running.")


def check(what: str, holds: bool) -> None:
    print(f"{'Holds' if holds else 'FAILS'}: {what}", flush=True)
    if not holds:
        sys.exit(log()[-4000:])


def drill() -> None:
    job = submit(f"run_name={ODD_NAME}", "steps=1000000", "host_timeout_seconds=20")
    wait_for_steps(1)
    check("two tasks form one cluster", "on 2 host(s)" in log())

    output("sbatch", "--partition=high", "--exclusive", "--output=/dev/null", "--wrap=true")
    wait_for_steps(2)
    check("a preempted job saves and is requeued", (log().count("on request"), field(job, "Restarts")) == (1, "1"))

    minutes = int(field(job, "RunTime").split(":")[1]) + 2
    output("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")
    wait_until("a requeue", lambda: field(job, "Restarts") == "2")
    output("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_for_steps(3)
    check("it saves before its time limit", log().count("on request") == 2)

    kill_one_task()
    wait_for_steps(4)
    check("after a kill it starts again in its allocation", field(job, "Restarts") == "2")

    output("scancel", job)
    wait_until("the end", lambda: field(job, "JobState") == "CANCELLED")
    check("a cancelled job saves and stays away", (log().count("on request"), field(job, "Restarts")) == (3, "2"))

    broken = digests(ODD_NAME)
    job = submit("run_name=unbroken", f"steps={len(broken)}")
    wait_until("a finished job", lambda: field(job, "JobState") == "COMPLETED")
    check(f"all {len(broken)} batches are those of an unbroken run", broken == digests("unbroken"))

    job = submit("run_name=mistake", "grain_train_files=missing")
    wait_until("a failed job", lambda: field(job, "JobState") == "FAILED")
    was_repeated = "starts again" in Path(f"mistake-{job}.log").read_text() or field(job, "Restarts") != "0"
    check("a mistake exits 2, once", field(job, "ExitCode") == "2:0" and not was_repeated)


if __name__ == "__main__":
    if sys.argv[1:] != ["--inside"]:
        isolated = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # A shell is process 1, to collect the daemons' orphans.
        os.execvp("unshare", [*isolated, "bash", "-c", '"$@"; exit', "-", sys.executable, __file__, "--inside"])
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        os.chdir(work)
        start_slurm(Path(work))
        drill()
