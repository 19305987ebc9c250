"""The CONFIG key=value arguments that most subcommands take."""

import argparse

from maxdata.config import Config, load_config
from maxdata.data.formats.detection import check_file_type
from maxdata.data.plugins import load_plugin


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a YAML file or a shipped config; default base.yml")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="settings that beat the file's")


def config_from(arguments: argparse.Namespace) -> Config:
    path, overrides = arguments.config or "base.yml", arguments.overrides
    if path.partition("=")[0].isidentifier() and "=" in path:  # The file was left out.
        path, overrides = "base.yml", [path, *overrides]
    config = load_config(path, *overrides)
    for plugin in config.data.plugins:
        load_plugin(plugin)
    check_file_type(config.data.grain_file_type)
    return config
