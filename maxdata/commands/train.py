"""Train a model, or resume the run of the same name."""

import argparse
import contextlib
import gc
import sys
from collections.abc import Iterator

from maxdata import signals
from maxdata.commands.arguments import add_config_arguments, config_from
from maxdata.config import reference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.epilog = reference.as_text()


def run(arguments: argparse.Namespace) -> int:
    signals.hold()
    config = config_from(arguments)
    with _sparing_the_collector() if "jax" not in sys.modules else contextlib.nullcontext():
        from maxdata.training.job import train  # Only now, so that a mistake in the config does not wait for JAX.

    train(config)
    return 0


@contextlib.contextmanager
def _sparing_the_collector() -> Iterator[None]:
    """Imports make many objects and no garbage. Each full collection would go through them, now and between steps."""
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
