"""Transformers, PEFT and PyTorch, in a process and an environment of their own."""

import json
import os
import subprocess
from pathlib import Path

import pytest

_TESTS = Path(__file__).parent
REFERENCE_PYTHON = os.environ.get("MAXDATA_REFERENCE_PYTHON", str(_TESTS.parent / ".reference/bin/python"))


@pytest.fixture(scope="session")
def reference():
    """`reference("module.function", ...)` calls a function in tests/reference, with JSON values and paths."""
    if not os.path.exists(REFERENCE_PYTHON):
        pytest.fail("The reference environment is missing. `make reference` sets it up.")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    argv = [REFERENCE_PYTHON, _TESTS / "reference/serve.py"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as server:

        def call(name, *arguments, **options):
            print(json.dumps([name, os.getcwd(), arguments, options], default=str), file=server.stdin, flush=True)
            reply = json.loads(server.stdout.readline())
            assert "failure" not in reply, reply["failure"]
            return reply["result"]

        yield call
