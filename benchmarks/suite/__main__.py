"""Runs maxdata beside MaxText and Levanter, and prints a table. Exits 1 if a target is missed or cannot be run.

make bench
make bench BENCH='--only start step-21M --repeats 1'

docs/performance.md gives the method.
"""

import argparse
import compileall
import signal
import sys
from pathlib import Path

from processes import require_isolation
from rows import ROWS, Repeat
from table import as_markdown, describe_setting, is_met, spread
from workspace import Workspace, load_json, save_json, say

import maxdata

ROOT = Path(__file__).resolve().parents[2]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("bench", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--resume", action="store_true", help="add to the repeats saved for this commit")
    parser.add_argument("--corpus", type=Path, help='JSONL with a "text" field; default: Debian\'s documentation')
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks/work", help="for the peers, inputs and results")
    parser.add_argument("--libtpu", type=Path, default=ROOT / ".libtpu", help="where make tpu-compiler put it")
    parser.add_argument("--gpu-compiler", type=Path, default=ROOT / ".gpu-compiler", help="likewise")
    parser.add_argument("--peer-python", default="3.12", help="a Python 3.12 for the peers, if uv finds none")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    if arguments.corpus and not arguments.corpus.is_file():
        parser.error(f"--corpus {arguments.corpus} is not a file")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):  # So that no suspended process is left behind.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    require_isolation()
    compileall.compile_dir(Path(maxdata.__file__).parent, quiet=2)  # As an install does for the peers.
    work = Workspace(arguments.work, arguments.corpus, arguments.libtpu, arguments.gpu_compiler, arguments.peer_python)
    saved, table = work.inputs / "results.json", work.folder / "results.md"
    results, setting = load_json(saved), describe_setting(work)
    names = [name for name in ROWS if name in arguments.only]
    if not_run := [name for name in names if ROWS[name].compiler == "tpu" and not work.has_tpu_compiler]:
        say(f"There is no TPU compiler in {work.libtpu}. For {', '.join(not_run)}, run make tpu-compiler.")
        names = [name for name in names if name not in not_run]
    for name in names:  # A median must not mix machines or commits.
        if not arguments.resume or results.get(name, {}).get("setting") != setting:
            results.pop(name, None)
    for index in range(arguments.repeats):
        repeat = Repeat(work, index)
        for name in names:
            row, pairs = ROWS[name], results.get(name, {}).get("pairs", [])
            if len(pairs) > index or (pairs and row.compiler):
                continue
            ours, theirs = row.measure(repeat)
            results[name] = {"pairs": [*pairs, [ours, theirs]], "setting": setting, "versions": work.versions}
            save_json(saved, results)
            table.write_text(as_markdown(results))
            say(f"Repeat {index + 1}, {name}: {spread([ours], row.unit)} against {spread([theirs], row.unit)}")
    print(as_markdown(results), end="")
    missed = [name for name in names if not is_met(ROWS[name], results[name])]
    say(f"The table is in {table}. Missed: {', '.join(missed) or 'none'}. Not run: {', '.join(not_run) or 'none'}.")
    sys.exit(bool(missed or not_run))


main()
