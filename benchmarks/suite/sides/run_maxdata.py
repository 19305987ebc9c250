"""maxdata's side of each row."""

import contextlib
import io
import json
import logging
import re
import threading
import time
from pathlib import Path

import probe


def epoch(settings: list[str]) -> None:
    from maxdata import create_data_iterator, create_mesh, load_config

    config = load_config("base.yml", *settings)
    mesh = create_mesh(config)
    probe.read_epoch(lambda: create_data_iterator(config, mesh), probe.batch_fields)
    probe.report_versions("jax", "tokenizers", "sentencepiece")


def memory(settings: list[str]) -> None:
    """Without JAX, whose own memory would flatter the ratio. The kernel keeps no peak of these pages, so we look."""
    from maxdata import load_config, make_dataset

    sizes = []

    def look() -> None:
        while True:
            kilobytes = re.findall(r"(?:RssAnon|RssShmem):\s*(\d+)", Path("/proc/self/status").read_text())
            sizes.append(1024 * sum(map(int, kilobytes)))
            time.sleep(0.01)

    threading.Thread(target=look, daemon=True).start()
    probe.read_epoch(lambda: make_dataset(load_config("base.yml", *settings), probe.ROWS), probe.batch_fields)
    probe.report(peak_bytes=max(sizes))


def train(settings: list[str]) -> None:
    from maxdata.cli import main

    probe.watch_training(logging.getLogger("maxdata"))
    try:
        main(["train", "base.yml", *settings])
    finally:
        probe.report_versions("jax")


def prepare(settings: list[str]) -> None:
    from maxdata.cli import main

    main(["prepare", "base.yml", *settings])


def compile_ahead(settings: list[str]) -> None:
    from maxdata.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main(["compile", "base.yml", *settings, "--json"])
        except SystemExit as ending:
            if ending.code:
                raise
    probe.report(**(report := json.loads(output.getvalue())))
    probe.report_versions("jax", *([] if report["attention"] == "gpu_flash" else ["libtpu"]))


if __name__ == "__main__":
    probe.main(epoch=epoch, memory=memory, train=train, prepare=prepare, compile=compile_ahead)
