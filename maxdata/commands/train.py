"""Train a model, or resume the run of the same name."""

import argparse

from maxdata import sigterm
from maxdata.commands.arguments import add_config_arguments, config_from
from maxdata.config import reference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.epilog = reference.as_text()


def run(arguments: argparse.Namespace) -> int:
    sigterm.hold()
    config = config_from(arguments)
    from maxdata.training.job import train  # Only now, so that a mistake in the config does not wait for JAX.

    train(config)
    return 0
