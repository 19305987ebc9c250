"""Runs maxdata's loader beside MaxText's on one corpus, and prints the ratios. Exits 1 if a target is missed.

python benchmarks/data.py benchmarks/work/debian.jsonl

docs/performance.md gives the method.
"""

import argparse
import contextlib
import dataclasses
import json
import platform
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import sentencepiece
from array_record.python.array_record_module import ArrayRecordWriter

from maxdata import load_config, make_dataset
from maxdata.data.corpus import open_corpus
from maxdata.data.formats import FORMATS, BadRecord, Part
from maxdata.data.formats.tf_example import example_class
from maxdata.processes import usable_cores

HERE = Path(__file__).resolve().parent
MAXTEXT = "maxtext[tpu]==0.2.5"
LENGTH = 2048
SHARDS = 8
COLD_TARGET, WARM_TARGET, PADDING_TARGET = 2, 10, 0.005


@dataclasses.dataclass(frozen=True)
class Epoch:
    targets: int
    places: int
    seconds: float
    first_batch: float

    @property
    def rate(self) -> float:
        return self.targets / self.seconds

    @property
    def rate_after_start(self) -> float:
        return self.targets / (self.seconds - self.first_batch)


def install_maxtext(folder: Path) -> Path:
    python = folder / "bin" / "python"
    if not (folder / "installed").exists():
        if not shutil.which("python3.12"):
            sys.exit("MaxText needs python3.12 on the PATH. Or give --maxtext-python.")
        subprocess.run(["python3.12", "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "uv"], check=True)
        uv_install = [python, "-m", "uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
        subprocess.run([*uv_install, "--resolution=lowest", MAXTEXT], check=True)
        (folder / "installed").touch()
    return python


def read_texts(pattern: str, column: str) -> list[str]:
    texts = []
    for source in open_corpus(load_config("base.yml", f"grain_train_files={pattern}").data).sources:
        for file in source.files:
            for record in FORMATS[file.format].read(Part(f"{source.root}/{file.name}")):
                if isinstance(record, BadRecord):
                    sys.exit(f"{file.name} has a bad record: {record.reason}")
                text = record if isinstance(record, str) else record[column]
                texts.append(text.decode() if isinstance(text, bytes) else text)
    return list(filter(None, texts))


def write_shards(stem: Path, values: list[str] | list[np.ndarray]) -> str:
    """MaxText needs ArrayRecord, so both sides read that."""
    for shard in range(SHARDS):
        writer = ArrayRecordWriter(f"{stem}.array_record-{shard:05d}-of-{SHARDS:05d}", "group_size:1")
        for value in values[shard::SHARDS]:
            example = example_class()()
            feature = example.features.entries.add(name="text").feature
            if isinstance(value, str):
                feature.bytes.value.append(value.encode())
            else:
                feature.integers.value.extend(value.tolist())
            writer.write(example.SerializeToString())
        writer.close()
    return f"grain_train_files={stem}.array_record-*"


def read_epoch(python: Path | str, side: str, overrides: list[str]) -> Epoch:
    process = subprocess.run([python, HERE / "read_epoch.py", side, *overrides], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{side} failed with {' '.join(overrides)}:\n{process.stderr[-3000:]}")
    return Epoch(**json.loads(process.stdout.splitlines()[-1]))


def tune_maxtext(python: Path, label: str, overrides: list[str]) -> list[str]:
    # Its other packers refuse ids that are longer than a row.
    overrides = [*overrides, "grain_packing_type=concat_then_split"]
    cores = usable_cores()
    rates = {}
    for workers, threads, buffer in [(0, 1, 1), (0, 4, 1), (cores, 1, 8), (cores, 4, 8), (cores, 16, 8)]:
        settings = (
            f"grain_worker_count={workers}",
            f"grain_num_threads={threads}",
            f"grain_per_worker_buffer_size={buffer}",
        )
        rates[settings] = read_epoch(python, "maxtext", [*overrides, *settings]).rate_after_start
        print(f"  MaxText, {label}, {' '.join(settings)}: {rates[settings] / 1e6:.2f}M tokens/s", flush=True)
    return [*overrides, *max(rates, key=rates.__getitem__)]


def trains_on_every_pair(documents: list[np.ndarray], overrides: list[str]) -> bool:
    """Whether an epoch holds exactly the (input, target) pairs that SentencePiece itself gives."""
    expected = np.concatenate([ids[:-1].astype(np.int64) << 32 | ids[1:] for ids in documents])
    with contextlib.closing(iter(make_dataset(load_config("base.yml", *overrides), 64))) as batches:
        pairs = [(b["inputs"].astype(np.int64) << 32 | b["targets"])[b["targets_segmentation"] > 0] for b in batches]
    return np.array_equal(np.sort(expected), np.sort(np.concatenate(pairs)))


def summary(rates: list[float]) -> str:
    return f"{statistics.median(rates) / 1e6:.2f}M ({min(rates) / 1e6:.2f} to {max(rates) / 1e6:.2f})"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", help="text in any format that maxdata reads: a file, folder or glob")
    parser.add_argument("--column", default="text")
    parser.add_argument("--tokenizer", type=Path, help="a SentencePiece model; default: MaxText's Llama 2 model")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--work", type=Path, default=HERE / "work")
    parser.add_argument("--maxtext-python", type=Path, help="of an environment with MaxText; default: install one")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    python = arguments.maxtext_python or install_maxtext(work / "maxtext")
    tokenizer = arguments.tokenizer or next(python.parent.parent.glob("lib/*/*/maxtext/**/tokenizer.llama2"))
    texts = read_texts(arguments.corpus, arguments.column)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tokenizer))
    documents = reference.encode(texts, add_bos=True, add_eos=True, return_type="numpy")
    pairs = sum(len(ids) - 1 for ids in documents)
    print(f"{len(texts)} documents, {sum(len(text.encode()) for text in texts) / 1e6:.1f} MB, {pairs} targets")
    print(f"{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}, {MAXTEXT}", flush=True)

    shared = [f"max_target_length={LENGTH}", f"per_device_batch_size={arguments.batch}", "num_epoch=1", "run_name=b"]
    shared += [f"tokenizer_path={tokenizer.resolve()}", f"base_output_directory={work}", "dataset_type=grain"]
    raw = [*shared, write_shards(work / "text", texts), "use_truncation=false"]
    tokenized = [*shared, write_shards(work / "ids", documents), "tokenize_train_data=false"]
    their_raw, their_tokenized = tune_maxtext(python, "text", raw), tune_maxtext(python, "ids", tokenized)

    runs: dict[str, list[Epoch]] = {"their raw": [], "cold": [], "their tokenized": [], "warm": []}
    for _ in range(arguments.repeats):
        shutil.rmtree(work / "data_cache", ignore_errors=True)
        runs["their raw"].append(read_epoch(python, "maxtext", their_raw))
        runs["cold"].append(read_epoch(sys.executable, "maxdata", raw))
        runs["their tokenized"].append(read_epoch(python, "maxtext", their_tokenized))
        runs["warm"].append(read_epoch(sys.executable, "maxdata", raw))

    print("\n| Tokens/s: median (range) | maxdata | MaxText | Ratio | Target |\n|---|---|---|---|---|")
    met = []
    for label, ours, theirs, target in [
        ("Raw text, cold cache", "cold", "their raw", COLD_TARGET),
        ("Warm cache against pre-tokenized", "warm", "their tokenized", WARM_TARGET),
    ]:
        our_rates, their_rates = [run.rate for run in runs[ours]], [run.rate_after_start for run in runs[theirs]]
        ratio = statistics.median(our_rates) / statistics.median(their_rates)
        met.append(ratio >= target)
        verdict = f"{target}x, {'met' if met[-1] else 'missed'}"
        print(f"| {label} | {summary(our_rates)} | {summary(their_rates)} | {ratio:.1f}x | {verdict} |")
    print()
    for name, epochs in runs.items():
        first_batch = statistics.median(epoch.first_batch for epoch in epochs)
        padding, share = 1 - epochs[0].targets / epochs[0].places, epochs[0].targets / pairs
        print(f"{name}: first batch in {first_batch:.2f} s, {padding:.2%} untrained places, {share:.2%} of the targets")
    met += [1 - runs["cold"][0].targets / runs["cold"][0].places < PADDING_TARGET, trains_on_every_pair(documents, raw)]
    print(f"Padding under {PADDING_TARGET:.1%}: {met[-2]}. Every pair exactly once: {met[-1]}.")
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
