"""The held-out loss of a run that is extended from 100 steps to 1,000, against an unbroken one.

python benchmarks/extension.py [key=value ...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

SETTINGS = ["held_out_fraction=0.05", "eval_interval=1000", "eval_start_step=999", "eval_steps=40", *sys.argv[1:]]


def held_out_loss(folder: str, name: str, lengths: list[int]) -> float:
    for steps in lengths:
        keys = [*SETTINGS, f"base_output_directory={folder}", f"run_name={name}", f"steps={steps}"]
        subprocess.run(
            [sys.executable, "-m", "maxdata.train", "base.yml", *keys], check=True, stdout=subprocess.DEVNULL
        )
    return json.loads(Path(folder, name, "metrics.jsonl").read_text().splitlines()[-1])["eval/avg_loss"]


with tempfile.TemporaryDirectory() as output:
    unbroken, extended = held_out_loss(output, "unbroken", [1000]), held_out_loss(output, "extended", [100, 1000])
print(f"unbroken {unbroken:.4f}, extended {extended:.4f}: {extended / unbroken - 1:+.2%}")
