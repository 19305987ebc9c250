"""What `maxdata report` costs as a run grows to a million steps. Exits 1 if memory or the file grows 1.5 times.

python benchmarks/report.py

The metrics are those of a short real run, repeated with noise. It needs 2 GB of disk. docs/report.md gives the method.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import orjson

SPIKE_PERIOD, EVALUATION_PERIOD, LAUNCH_PERIOD, TARGET = 500, 1000, 50_000, 1.5
SOURCES = ("asyncio", "email", "http", "logging")
MAXDATA = [sys.executable, "-m", "maxdata"]


def train(work: Path) -> Path:
    sources = [{"name": name, "files": f"{{stdlib}}/{name}/*.py"} for name in SOURCES]
    settings = [f"sources={json.dumps(sources)}", f"base_output_directory={work}", "run_name=long", "steps=2"]
    settings += ["grain_eval_files={stdlib}/json/*.py", "eval_interval=1", "eval_steps=1", "enable_tensorboard=false"]
    subprocess.run([*MAXDATA, "train", "base.yml", *settings], check=True, stdout=subprocess.DEVNULL)
    return work / "long"


def stretch(metrics: Path, real: list[dict], steps: int) -> None:
    training = [record for record in real if "learning/loss" in record]
    evaluation, noise = next(record for record in real if "eval/avg_loss" in record), random.Random(0)
    with metrics.open("wb") as file:
        for step in range(steps):
            record = training[1 if step % LAUNCH_PERIOD else 0] | {"step": step}
            loss = 2 + 4 / (1 + step / 100) ** 0.4
            record |= {key: noise.gauss(loss, 0.05) for key in record if "loss" in key}
            record |= {key: value * noise.uniform(0.9, 1.1) for key, value in record.items() if key.startswith("perf/")}
            if step % SPIKE_PERIOD == SPIKE_PERIOD - 1:
                record["learning/loss"] = value = loss * (1.1 + noise.expovariate(10))
                rows = [{"row": row, "source": name, "loss": value} for row, name in enumerate(SOURCES[:3])]
                record["spike"] = {"metric": "learning/loss", "value": value, "usual": loss, "rows": rows}
            file.write(orjson.dumps(record) + b"\n")
            if step % EVALUATION_PERIOD == EVALUATION_PERIOD - 1:
                file.write(orjson.dumps(evaluation | {"step": step, "eval/avg_loss": loss}) + b"\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--keep", type=Path, metavar="FILE", help="where to leave the last report")
    arguments = parser.parse_args()
    print("| Steps | metrics.jsonl | CPU time | Peak memory | Report |\n" + "|---" * 5 + "|")
    costs = []
    with tempfile.TemporaryDirectory() as work:
        run = train(Path(work))
        metrics, report = run / "metrics.jsonl", arguments.keep or run / "report.html"
        real = list(map(json.loads, metrics.read_text().splitlines()))
        for steps in (10_000, 1_000_000):
            stretch(metrics, real, steps)
            process = subprocess.Popen([*MAXDATA, "report", run, "--to", report], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("maxdata report failed.")
            costs.append((usage.ru_maxrss / 1e3, report.stat().st_size / 1e6))
            print(
                f"| {steps:,} | {metrics.stat().st_size / 1e6:,.0f} MB | {usage.ru_utime + usage.ru_stime:.1f} s "
                f"| {costs[-1][0]:.0f} MB | {costs[-1][1]:.1f} MB |"
            )
    sys.exit(any(large > TARGET * small for small, large in zip(*costs, strict=True)))


if __name__ == "__main__":
    main()
