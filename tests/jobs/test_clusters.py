"""Clusters that `maxdata launch` did not form."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import TINY_MODEL, column, metrics, run, sentences, write_jsonl

pytestmark = pytest.mark.slow

TRAIN = [sys.executable, "-m", "maxdata.train", "base.yml", *TINY_MODEL, "grain_train_files=a.jsonl"]
TRAIN += ["base_output_directory=out", "run_name=run", "global_batch_size=8", "enable_tensorboard=false"]
WITHOUT_NETWORK = ["unshare", "--map-root-user", "--net"]


@pytest.fixture(autouse=True)
def _corpus(monkeypatch):
    write_jsonl("a.jsonl", sentences(100))
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")


def test_hosts_join_by_keys_or_maxtexts_variables_and_are_observed_across_a_restart(monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", os.path.abspath("wandb_home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    observed = [*TRAIN, "enable_wandb=true", "hf_access_token=hf_SECRET", "profiler=xplane", "profiler_steps=1"]
    variables = {"JAX_COORDINATOR_IP": "127.0.0.1", "JAX_COORDINATOR_PORT": str(port), "NNODES": "2", "NODE_RANK": "1"}
    with subprocess.Popen([*observed, "steps=3"], env=os.environ | variables) as second:
        try:
            first = run([*observed, "steps=3", f"coordinator_address=127.0.0.1:{port}", "num_hosts=2", "host_index=0"])
            assert second.wait(600) == 0
        finally:
            second.kill()
    assert "2 cpu device(s) on 2 host(s)" in first.stdout
    assert not list(Path("out").glob(".jax_cache/*"))

    run([*observed, "steps=5", "peak_tflops_per_device=0.5"])
    assert list(Path("out").glob(".jax_cache/*"))
    steps = metrics()
    assert [entry.get("perf/mfu") for entry in steps[:3]] == [None] * 3
    assert column(steps[3:], "perf/mfu") == [2 * entry["perf/per_device_tflops_per_sec"] for entry in steps[3:]]
    traces = Path("out/run/tensorboard/run/plugins/profile").glob("*/*.xplane.pb")
    assert sorted(trace.parent.name for trace in traces) == ["step_1", "step_4"]

    launches = sorted(Path("out/run/wandb").glob("offline-run-*/*.wandb"))
    assert len(launches) == 2
    assert launches[0].name == launches[1].name  # The id.
    for launch, own_steps in zip(launches, (steps[:3], steps[3:]), strict=True):
        content = launch.read_bytes()
        assert b"base_emb_dim" in content
        assert [entry for entry in steps if entry["data/batch_digest"].encode() in content] == own_steps
    assert not [path for path in Path().rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


def test_mpirun_forms_a_cluster():
    if not shutil.which("mpirun") or not shutil.which("ip") or subprocess.run([*WITHOUT_NETWORK, "true"]).returncode:
        pytest.skip("needs Open MPI, and a network namespace for its open ports")
    is_detected = "Open MPI) 4." in run(["mpirun", "--version"]).stdout
    network = "ip link add name one type veth peer name two && ip address add 192.0.2.1/24 dev one"
    network += ' && for link in lo one two; do ip link set $link up; done && exec "$@"'
    mpirun = [*WITHOUT_NETWORK, "sh", "-c", network, "-", "mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
    process = run([*mpirun, *TRAIN, "steps=2", *([] if is_detected else ["coordinator_address=127.0.0.1:8476"])])
    assert "2 cpu device(s) on 2 host(s)" in process.stdout
    assert column(metrics(), "step") == [0, 1]
