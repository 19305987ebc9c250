"""What a release stored must open in every later one."""

import json
import shutil
from pathlib import Path

import pytest

from helpers import TESTS, assert_same_run, command, maxdata, metrics, run

pytestmark = pytest.mark.slow


def test_a_run_of_format_version_1_goes_on_as_it_would_have():
    shutil.copytree(TESTS / "samples/run-v1", ".", dirs_exist_ok=True)
    assert "Resuming from" in run(command(["train", "stored.yml", "steps=10"], devices=2)).stdout
    assert_same_run(metrics("out/stored"), list(map(json.loads, Path("unbroken.jsonl").read_text().splitlines())))


def test_a_run_of_format_version_1_exports():
    shutil.copytree(TESTS / "samples/run-v1", ".", dirs_exist_ok=True)
    assert "checkpoints/3" in maxdata("export", "stored.yml", "--to=model")
    assert json.loads(Path("model/config.json").read_text())["hidden_size"] == 4


def test_a_run_of_format_version_2_goes_on_as_it_would_have():
    """Its sources are of eight formats, so where their parts and chunks end is pinned too."""
    shutil.copytree(TESTS / "samples/run-v2", ".", dirs_exist_ok=True)
    assert "Resuming from" in run(command(["train", "stored.yml", "steps=12"], devices=2)).stdout
    assert_same_run(metrics("out/stored"), list(map(json.loads, Path("unbroken.jsonl").read_text().splitlines())))


def test_a_run_of_format_version_3_goes_on_as_it_would_have():
    """It trains adapters on chats, so their order and masks, and the frozen weights' fingerprint, are pinned too."""
    shutil.copytree(TESTS / "samples/run-v3", ".", dirs_exist_ok=True)
    assert "Resuming from" in run(command(["train", "stored.yml", "steps=10"], devices=2)).stdout
    assert_same_run(metrics("out/stored"), list(map(json.loads, Path("unbroken.jsonl").read_text().splitlines())))
