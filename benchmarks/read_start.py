"""Reads a stream's first tokens as NumPy batches, and prints its figures as JSON.

scale.py and formats.py run this, each time in a new process: read_start.py TOKENS key=value ...
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROWS, LENGTH = 32, 2048


@dataclasses.dataclass(frozen=True)
class Start:
    first_batch: float  # Seconds after the imports.
    seconds: float
    tokens: int


def measure(tokens: float, overrides: list[str], work: Path) -> Start:
    """On a cold block cache."""
    with tempfile.TemporaryDirectory(dir=work) as output:
        settings = [f"base_output_directory={output}", f"max_target_length={LENGTH}", "num_epoch=1", *overrides]
        process = subprocess.run([sys.executable, __file__, str(tokens), *settings], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"Reading failed with {' '.join(overrides)}:\n{process.stderr[-3000:]}")
    return Start(**json.loads(process.stdout))


def main() -> None:
    import numpy as np

    from maxdata import load_config, make_dataset

    started, first_batch, tokens = time.perf_counter(), 0.0, 0
    batches = iter(make_dataset(load_config("base.yml", *sys.argv[2:]), ROWS))
    while tokens < float(sys.argv[1]) and (batch := next(batches, None)):
        tokens += int(np.count_nonzero(batch["targets_segmentation"]))
        first_batch = first_batch or time.perf_counter() - started
    seconds = time.perf_counter() - started
    print(json.dumps(dataclasses.asdict(Start(first_batch, seconds, tokens))))
    batches.close()


if __name__ == "__main__":
    main()
