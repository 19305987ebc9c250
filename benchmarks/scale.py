"""Time to the first batch, as a corpus grows a hundredfold. Exits 1 if it grows 1.5 times.

python benchmarks/scale.py benchmarks/work/debian.jsonl

It needs 14 GB of disk. docs/performance.md gives the method.
"""

import argparse
import gzip
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from read_start import measure

GROWTH, TARGET = 100, 1.5


def one_file(lines: list[bytes], copies: int, path: Path, pack: Callable[[bytes], bytes] = bytes) -> Path:
    content = pack(b"".join(lines))
    with path.open("wb") as file:
        file.writelines([content] * copies)
    return path


def many_files(lines: list[bytes], distinct: int, count: int, folder: Path) -> Path:
    """The corpus in `distinct` files, and links to those up to `count`."""
    folder.mkdir()
    for index in range(count):
        if index < distinct:
            (folder / f"{index:05d}.jsonl").write_bytes(b"".join(lines[index::distinct]))
        else:
            os.link(folder / f"{index % distinct:05d}.jsonl", folder / f"{index:05d}.jsonl")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="a JSONL file of about 100 MB, with 10,000 lines or more")
    parser.add_argument("--tokenizer", default="gpt2")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    lines = arguments.corpus.read_bytes().splitlines(keepends=True)
    print("| Corpus | First batch, small | Large | Ratio |\n" + "|---" * 4 + "|")
    ratios = []
    with tempfile.TemporaryDirectory(dir=arguments.corpus.parent) as folder:
        work, sizes = Path(folder).resolve(), (1, GROWTH)
        linked = many_files(lines, 100, 100 * GROWTH, work / "linked")
        shapes = {
            "One file": [one_file(lines, copies, work / f"{copies}.jsonl") for copies in sizes],
            "One gzip file": [one_file(lines, copies, work / f"{copies}.jsonl.gz", gzip.compress) for copies in sizes],
            "10,000 files": [many_files(lines, 10_000, 10_000, work / "tiny"), linked],
            "100 files, then 10,000": [many_files(lines, 100, 100, work / "few"), linked],
        }
        os.sync()
        for label, corpora in shapes.items():
            settings = [[f"grain_train_files={corpus}", f"tokenizer_path={arguments.tokenizer}"] for corpus in corpora]
            runs = [[measure(1, overrides, work) for overrides in settings] for _ in range(arguments.repeats)]
            small, large = (statistics.median(pair[side].first_batch for pair in runs) for side in (0, 1))
            ratios.append(large / small)
            print(f"| {label} | {small:.2f} s | {large:.2f} s | {ratios[-1]:.2f} |", flush=True)
    sys.exit(max(ratios) > TARGET)


if __name__ == "__main__":
    main()
