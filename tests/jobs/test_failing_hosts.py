"""Hosts that die, hang or disagree, with no launcher to end the others."""

import contextlib
import os
import re
import socket
import subprocess
import sys

import pytest

from helpers import TESTS, write_jsonl
from maxdata.processes import Launch

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def hosts(fault, victim, *overrides_by_host):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    write_jsonl("a.jsonl", ["a"])
    with contextlib.ExitStack() as stack:
        started = []
        for host, overrides in enumerate(overrides_by_host):
            launch = Launch(os.getpid(), coordinator, host, len(overrides_by_host), 1)
            argv = [sys.executable, TESTS / "scripts/failing_host.py", fault, str(victim), *overrides.split()]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            environment = os.environ | launch.environment() | {"JAX_NUM_CPU_DEVICES": "1"}
            started.append(stack.enter_context(subprocess.Popen(argv, env=environment, **streams)))
            stack.callback(started[-1].kill)
        yield started


def end_of(host):
    output, _ = host.communicate(timeout=300)
    return host.returncode, output


DATA = "grain_train_files=a.jsonl"


def test_a_dead_or_stopped_host_ends_the_others_which_name_it():
    cases = [
        ("SIGKILL", 1, r"Host 1 (did not come|.* has given no sign of life)"),
        ("SIGSTOP", 1, r"Host 1 .*has given no sign of life for host_timeout_seconds=5"),
        ("SIGKILL", 0, r"Host 0, which coordinates|leader task"),  # JAX may abort the process first.
        ("SIGSTOP", 0, r"Host 0, which coordinates"),
    ]
    with contextlib.ExitStack() as stack:  # At once, since most of it is waiting.
        jobs = [stack.enter_context(hosts(*case[:2], *[f"{DATA} host_timeout_seconds=5"] * 2)) for case in cases]
        for job, (_, victim, naming) in zip(jobs, cases, strict=True):
            status, output = end_of(job[1 - victim])
            assert status not in (0, 143), output
            assert re.search(naming, output), output


def test_a_host_that_hangs_on_its_data_shows_its_stack_and_is_named_by_all():
    with hosts("hang", 1, *[f"{DATA} stall_timeout_seconds=3"] * 2) as job:
        ends = [end_of(host) for host in job]
    for status, output in ends:
        assert status == 1, output
        assert re.search(r"Host 1 \S+ is behind: it waits for the data of step 3", output), output
    assert re.search(r"has waited \d s for step 3", ends[0][1])
    assert re.search(r"(?s)has waited \d s for the data of step 3.*Thread MainThread:.*in wait_for_ever", ends[1][1])


def test_sigterm_to_one_host_stops_all_at_one_step_or_at_once_in_start_up():
    with hosts("SIGTERM", 1, DATA, DATA) as training, hosts("early", 1, DATA, DATA) as starting:
        ends = [end_of(host) for host in (*training, *starting)]
    assert [status for status, _ in ends] == [143] * 4, ends
    assert re.findall(r"last step \d+", ends[0][1]) == re.findall(r"last step \d+", ends[1][1]) != []
    assert "before the first step" in ends[2][1]


def test_hosts_stop_with_the_key_or_file_that_differs_and_may_have_their_own_paths():
    for name, texts in {"here/a": ["a"], "here/b": ["b"], "here/c": ["c"], "there/a": ["a"], "there/b": ["bb"]}.items():
        write_jsonl(f"{name}.jsonl", texts)
    own = "grain_train_files=there data_cache_dir=cache base_output_directory=mounted grain_worker_count=2"
    with (
        hosts("hang", 0, DATA, f"{DATA} adam_b1=0.8") as keys,
        hosts("hang", 0, "grain_train_files=here", own) as files,
    ):
        for status, output in map(end_of, keys):
            assert status == 2
            assert "config:\n  adam_b1 is 0.9 on host 0 and 0.8 on host 1\n\n" in output
        for status, output in map(end_of, files):
            assert status == 2
            assert (
                "data:\n  b.jsonl in train source 0 is 14 bytes of jsonl on host 0 and 15 bytes of jsonl on host 1\n"
                "  c.jsonl in train source 0 is 14 bytes of jsonl on host 0 and missing on host 1\n\n"
            ) in output
