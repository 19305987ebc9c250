"""The jobs that `maxdata launch` prints. bash runs the scripts, with stand-ins for the schedulers' commands.

benchmarks/slurm.py runs the first on a real Slurm.
"""

import os
import re
from pathlib import Path

import hypothesis
import pytest
import yaml
from hypothesis import strategies as st

from helpers import maxdata, run
from maxdata import load_config
from maxdata.distributed.discovery import Membership, find_membership

JOBSET, TPU_VM = ["--jobset", "--image=trainer:1"], ["--tpu-vm", "--zone=z"]
PIECES = [*"\n\r\t '\"\\`!%#;&|*~{}y$é\x85\u2028", "\r\n", "$(touch x)", "$(HOME)", "$$", "%j", "\n#SBATCH -N9", "1e3"]
WORDS = st.lists(st.lists(st.sampled_from(PIECES), max_size=5).map("".join), max_size=4)

NEXT = 'next() { read -r line <"$1"; sed -i 1d "$1"; echo "$line"; }'
STAND_INS = {
    "python3": 'printf "%s\\0" "$@" >arguments; echo start >>events; exit $(next statuses)',
    "srun": 'while [[ $1 == --* ]]; do shift; done; python3 "${@:2}"',
    "squeue": "next states",
    "scontrol": 'echo "$1" >>events',
    "sleep": "",
    "gcloud": """case $4 in
        describe) next states ;;
        ssh) for worker in $WORKERS; do bash -c "${9#--command=}"; done ;;
        *) echo "$4" >>events ;;
    esac""",
}


@pytest.fixture
def play(tmp_path):
    """Runs a script, given the statuses of the trainer and the states of the job or TPU. Gives what happened."""
    (tmp_path / "bin").mkdir()
    for name, body in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{NEXT}\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def play(script, statuses="0", states="READY", status=0, workers="0"):
        for name, text in {"statuses": statuses, "states": states, "events": ""}.items():
            Path(name).write_text("".join(f"{word.strip('-')}\n" for word in text.split()))
        Path("job.sh").write_text(script)
        run(["bash", "job.sh"], status, env={"PATH": f"{tmp_path}/bin:{os.defpath}", "WORKERS": workers})
        return " ".join(Path("events").read_text().split())

    return play


def job(options, *command):
    return maxdata("launch", *options, "--", *(command or ["train"]))


def job_spec(manifest):
    return yaml.safe_load(manifest)["spec"]["replicatedJobs"][0]["template"]["spec"]


def container(manifest):
    return job_spec(manifest)["template"]["spec"]["containers"][0]


@hypothesis.settings(max_examples=25, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(WORDS)
@hypothesis.example(PIECES)
def test_every_argument_arrives_as_it_was_given(play, words):
    for options in (["--slurm"], TPU_VM):
        script = job(options, "loop.py", *words)
        play(script)
        assert Path("arguments").read_bytes().decode().split("\0") == ["loop.py", *words, ""]
        assert "\r" not in script  # sbatch would refuse it.
    command = container(job(JOBSET, "loop.py", *words))["command"]
    expanded = [re.sub(r"\$\$|\$\([^)]*\)", lambda match: "$" if match[0] == "$$" else "?", word) for word in command]
    assert expanded == ["python3", "loop.py", *words]


def test_a_run_name_cannot_add_to_the_sbatch_lines():
    def directives(name):
        return [line for line in job(["--slurm"], "train", f"run_name={name}").split("\n") if line[:7] == "#SBATCH"]

    assert directives("A%j\n#SBATCH -N9") == directives("a-j--sbatch--n9")
    assert "#SBATCH --job-name=a-j--sbatch--n9" in directives("a-j--sbatch--n9")


@pytest.mark.parametrize(
    ("statuses", "states", "status", "events"),
    [
        ("2", "RUNNING", 2, "start"),
        ("143", "RUNNING", 143, "start requeue"),
        ("143", "COMPLETING", 143, "start"),
        ("137 0", "RUNNING", 0, "start start"),
        ("137 1", "RUNNING RUNNING", 1, "start start"),
    ],
)
def test_slurm_restarts_what_may_go_better(play, statuses, states, status, events):
    assert play(job(["--slurm", "--max-restarts=1"]), statuses, states, status) == events


@pytest.mark.parametrize(
    ("statuses", "states", "status", "events"),
    [
        ("2 2", "READY", 2, "start start"),
        ("143 143 143 143 0 0", "READY READY READY", 0, "start start start start start start"),
        ("0 137 1 1", "READY READY READY READY", 1, "start start start start"),
        ("137 1 0 0", "READY PREEMPTED PREEMPTED - CREATING READY", 0, "start start delete create start start"),
        ("", "STOPPED", 1, ""),
    ],
)
def test_a_tpu_vm_restarts_what_may_go_better(play, statuses, states, status, events):
    script = job([*TPU_VM, "--max-restarts=1", "--spot=v6e-8:runtime", "--setup=cd . && touch 'set up'"])
    assert play(script, statuses, states, status, workers="0 1") == events
    assert Path("set up").exists() == bool(events)


def test_a_tpu_is_deleted_only_if_it_can_be_created_again(play):
    assert play(job(TPU_VM), "", "PREEMPTED", 1) == ""


def test_the_pods_of_a_jobset_find_each_other(monkeypatch):
    manifest = job([*JOBSET, "--hosts=4", "--devices-per-host=8", "--name=run"])
    for variable in [*container(manifest)["env"], {"name": "JOB_COMPLETION_INDEX", "value": "2"}]:
        monkeypatch.setenv(variable["name"], variable["value"])
    assert find_membership(load_config().runtime) == Membership("run-hosts-0-0.run:8476", 4, 2, None, "deactivate")
    assert container(manifest)["resources"] == {"limits": {"nvidia.com/gpu": 8}}


@pytest.mark.parametrize("devices", [[], ["--gke-tpu=tpu-v6e-slice:4x4:2"]])
def test_a_jobset_fits_its_schema(devices):
    """These models are generated from the OpenAPI schemas of JobSet and Kubernetes. They drop what they do not know."""
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet as JobSet

    text = job([*JOBSET, "--hosts=4", "--devices-per-host=4", *devices])
    spec, manifest = job_spec(text), yaml.safe_load(text)
    assert JobSet.from_dict(manifest).to_dict() == manifest
    misspelt = yaml.safe_load(text.replace("maxRestarts", "maxRestart"))
    assert JobSet.from_dict(misspelt).to_dict() != misspelt
    actions = {rule["onExitCodes"]["values"][0]: rule["action"] for rule in spec["podFailurePolicy"]["rules"]}
    assert actions == {2: "FailJob", 143: "Ignore"}


@pytest.mark.parametrize(
    ("options", "command", "message"),
    [
        (["--slurm"], ["train", "hf_access_token=SECRET"], "holds a token"),
        (JOBSET, ["train", "grain_train_files=https://example.invalid/a?signature=SECRET"], "holds a token"),
        ([*TPU_VM, "--setup=export HF_TOKEN=SECRET"], [], "holds a token"),
        (["--slurm"], ["train", "stepz=1"], "Did you mean steps"),
        (["--slurm", "--name=a\nb"], [], "such as a-b"),
        (["--jobset"], [], "needs an --image"),
        ([*JOBSET, "--gke-tpu=v6e"], [], "Give TPUs as in"),
        (JOBSET, ["loop.py", "\udcff"], "not UTF-8"),
        (["--tpu-vm"], [], "--zone"),
        (["--image=trainer"], [], "--image needs --jobset"),
    ],
)
def test_a_mistake_prints_no_job(capsys, options, command, message):
    assert maxdata("launch", *options, "--", *(command or ["train"]), status=2) == ""
    error = capsys.readouterr().err
    assert message in error
    assert "SECRET" not in error
