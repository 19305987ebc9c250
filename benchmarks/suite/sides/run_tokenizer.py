"""`tokenizers` on all cores, with nothing of maxdata."""

import glob
import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import probe


def encode(arguments: list[str]) -> None:
    """From texts in memory to arrays of ids."""
    settings = probe.as_dict(arguments)
    files = sorted(glob.glob(settings["grain_train_files"]))
    texts = [json.loads(line)["text"] for file in files for line in Path(file).read_bytes().splitlines()]
    ids = probe.plain_encoder(settings["tokenizer_path"])
    size, started = int(settings["batch_size"]), time.perf_counter()
    tokens = sum(sum(map(len, ids(texts[start : start + size]))) for start in range(0, len(texts), size))
    probe.report(tokens=tokens, rate=tokens / (time.perf_counter() - started))


def read(arguments: list[str]) -> None:
    """The least that any loader must do: load the tokenizer, read, parse and encode. No id is kept."""
    import numpy  # noqa: F401
    import orjson
    import tokenizers  # noqa: F401  # Imports are not timed on any side.

    settings = probe.as_dict(arguments)
    size, started = int(settings["batch_size"]), time.perf_counter()
    ids = probe.plain_encoder(settings["tokenizer_path"])

    def count(path: str) -> int:
        with open(path, "rb", buffering=2**20) as file:
            batches = iter(lambda: [orjson.loads(line)["text"] for line in itertools.islice(file, size)], [])
            return sum(sum(map(len, ids(texts))) for texts in batches)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        tokens = sum(pool.map(count, glob.glob(settings["grain_train_files"])))
    probe.report(tokens=tokens, rate=tokens / (time.perf_counter() - started))


if __name__ == "__main__":
    probe.main(encode=encode, read=read)
