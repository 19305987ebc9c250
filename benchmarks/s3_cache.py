"""Tokens per second that one host reads from a warm cache in an S3 server on loopback. Needs SeaweedFS's `weed`.

python benchmarks/s3_cache.py benchmarks/work/debian.jsonl
"""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from maxdata import load_config, make_dataset

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from s3_server import BUCKET, KEY, SECRET, running_s3


def rate(dataset: Iterable[Any], most_tokens: float) -> float:
    started, tokens = time.perf_counter(), 0
    with contextlib.closing(iter(dataset)) as batches:
        while tokens < most_tokens and (batch := next(batches, None)):
            tokens += int(np.count_nonzero(batch["targets_segmentation"]))
    return tokens / (time.perf_counter() - started)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, running_s3(Path(folder)) as client:
        os.environ.update(
            AWS_ENDPOINT_URL=client.meta.endpoint_url, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET
        )
        settings = [
            f"data_cache_dir=s3://{BUCKET}/cache",
            "tokenizer_path=gpt2",
            "max_target_length=2048",
            "num_epoch=1",
        ]
        dataset = make_dataset(load_config("base.yml", f"grain_train_files={sys.argv[1]}", *settings), 256)
        rate(dataset, float("inf"))  # Fills the cache.
        print(f"A sole reader: {rate(dataset, float('inf')) / 1e6:.2f}M tokens/s")
        print(f"One host of four: {rate(dataset.shard(0, 4), 3e6) / 1e6:.2f}M tokens/s")


if __name__ == "__main__":
    main()
