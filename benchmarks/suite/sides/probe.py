"""What every side's script shares. It runs in the peers' environments too, and imports nothing slow at the top."""

import fcntl
import importlib.metadata
import json
import logging
import os
import re
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

MARK = "@bench "
ROWS, LENGTH = 32, 2048

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def main(**jobs: Callable[[list[str]], None]) -> None:
    """SCRIPT JOB key=value ..."""
    with socket.socket() as any_socket:  # A new network namespace has its loopback down.
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    jobs[sys.argv[1]](sys.argv[2:])


def report(**figures: Any) -> None:
    os.write(1, f"\n{MARK}{json.dumps(figures)}\n".encode())


def report_versions(*packages: str) -> None:
    report(versions={"Python": sys.version.split()[0]} | {name: importlib.metadata.version(name) for name in packages})


def as_dict(settings: list[str]) -> dict[str, str]:
    return dict(setting.split("=", 1) for setting in settings)


def plain_encoder(folder: object) -> Callable[[list[str]], list[Any]]:
    """Texts to arrays of ids by `tokenizers` itself, through the fastest interface of either 0.23 or 1.0."""
    import numpy as np
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    if not hasattr(tokenizer, "compile"):
        return lambda texts: [np.array(one.ids) for one in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    encode = tokenizer.compile().encode_batch
    return lambda texts: [np.from_dlpack(one.ids_dlpack) for one in encode(texts, add_special_tokens=False)]


def read_epoch(create: Callable[[], Iterable[Any]], fields: Callable[[Any], tuple[Any, Any, Any]]) -> None:
    """`fields` gives a batch's inputs, targets and weights. $PAIRS names a file for the trained pairs."""
    import numpy as np

    started, kept, counts, clock = time.perf_counter(), [], [], []
    for batch in create():
        inputs, targets, weights = fields(batch)
        counts.append(int(np.count_nonzero(np.asarray(weights))))
        clock.append(time.perf_counter() - started)
        if "PAIRS" in os.environ:
            kept.append((np.array(inputs), np.array(targets), np.asarray(weights) > 0))
    if kept:
        np.save(os.environ["PAIRS"], np.concatenate([(a.astype(np.int64) << 32 | b)[used] for a, b, used in kept]))
    report(tokens=sum(counts), rate=sum(counts) / clock[-1], rate_after_start=sum(counts[1:]) / (clock[-1] - clock[0]))


def batch_fields(batch: dict[str, Any]) -> tuple[Any, Any, Any]:
    return batch["inputs"], batch["targets"], batch["targets_segmentation"]


def watch_training(logger: logging.Logger) -> None:
    """Reports each step as the trainer logs it."""

    def watch(record: logging.LogRecord) -> bool:
        if step := re.match(r"completed step: (\d+),.* total_weights: (\d+)", record.getMessage()):
            report(step=int(step[1]), tokens=int(step[2]))
        elif count := re.match(r"number parameters: .*\(([\d,]+)\)", record.getMessage()):
            report(parameters=int(count[1].replace(",", "")))
        return True

    logger.addFilter(watch)
