"""Print the rows of some steps, with the file and record of each piece.

Builds no model and needs no accelerator. Given an existing run, it follows that run's history.
"""

import argparse
import json
import re
import sys

from maxdata.commands.arguments import add_config_arguments, config_from

STDOUT_IS_DATA = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument("--steps", type=_steps, default=range(1), metavar="A:B", help="steps A to B - 1; default 0:1")
    parser.add_argument("--json", action="store_true", required=True, help="print one JSON object per row")


def run(arguments: argparse.Namespace) -> int:
    config = config_from(arguments)
    from maxdata.training.replay import replay

    for row in replay(config, arguments.steps):
        print(json.dumps(row, separators=(",", ":")))
    sys.stdout.flush()
    return 0


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?::(\d+))?", text)
    if not match or (match[2] and int(match[2]) < int(match[1])):
        raise argparse.ArgumentTypeError(f"expected A or A:B with A <= B, such as 100:102, but got {text!r}")
    return range(int(match[1]), int(match[2] or int(match[1]) + 1))
