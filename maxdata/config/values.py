"""Reads YAML and command-line values as text. A key's type decides what the text means.

So `run_name: 007` stays "007" and `learning_rate: 3e-4` is a number, whatever YAML would have guessed.
"""

import codecs
import re
import typing
from typing import Any

import pydantic
import yaml

from maxdata.errors import ConfigError
from maxdata.storage import Location

Raw = str | list[Any] | dict[str, Any]

_NOTHING = {"", "none", "null", "~"}
_MEANINGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off"), False),
    **dict.fromkeys((*_NOTHING, "{}")),
}
_MAX_VALUES = 100_000  # Aliases can make a small file expand without end.


def read_yaml(path: Location) -> list[tuple[str, Raw, int]]:
    """The file's top-level (key, value, line) entries in order, repeats included."""
    try:
        content = path.read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value != ""]
        if len(documents) > 1 or not all(isinstance(node, yaml.MappingNode) for node in documents):
            raise ConfigError(f"{path} must hold one set of `key: value` lines.")
        budget = iter(range(_MAX_VALUES))
        return [
            (str(_plain(name, budget)), _plain(value, budget), name.start_mark.line + 1)
            for document in documents
            for name, value in document.value
        ]
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    except yaml.YAMLError as error:  # Without the lines that it quotes, which may hold credentials.
        told = re.sub(r'"<unicode string>", |:\n    .*\n +\^', "", str(error))
        raise ConfigError(f"{path} is not valid YAML: {' '.join(told.split())}.") from None
    except RecursionError:
        raise ConfigError(f"{path} nests or repeats its values too deeply.") from None


def _plain(node: yaml.Node, budget: typing.Iterator[int]) -> Raw:
    if next(budget, None) is None:
        raise RecursionError
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, budget) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(_plain(name, budget)): _plain(value, budget) for name, value in node.value}
    return str(node.value)


def unquoted(text: str) -> str:
    """Drops quotes that a script passed through the shell, as in `run_name='a'`."""
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def for_type(raw: Raw, annotation: Any) -> Any:
    """Settles what pydantic cannot: nothing-words, lists written as text, and integers such as 1e4."""
    if not isinstance(raw, str):
        return raw
    kinds = _kinds(annotation)
    if raw.lower() in _NOTHING:
        empties = {"none": "none", type(None): None, tuple: (), str: ""}
        return next((empty for kind, empty in empties.items() if kind in kinds), raw)
    if tuple in kinds:
        return _as_list(raw)
    if kinds & {int, pydantic.ByteSize} and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", raw):
        return float(raw)
    return raw


def _as_list(text: str) -> Any:
    try:
        return yaml.load(text, yaml.BaseLoader) if text.startswith("[") else [text]
    except (yaml.YAMLError, RecursionError):
        return text


def _kinds(annotation: Any) -> set[Any]:
    """The types and literal values that an annotation allows."""
    if typing.get_origin(annotation) is tuple:
        return {tuple}
    if typing.get_origin(annotation) is typing.Annotated:
        return _kinds(typing.get_args(annotation)[0])
    return {kind for option in typing.get_args(annotation) for kind in _kinds(option)} or {annotation}


def canonical(raw: Any) -> Any:
    """A form in which two spellings of one value are equal, for keys whose type is not known."""
    if isinstance(raw, str) and raw.startswith("["):
        raw = _as_list(raw)
    if isinstance(raw, list | tuple):
        return [canonical(item) for item in raw] or None
    text = str(raw)
    try:
        return float(text)
    except ValueError:
        return _MEANINGS.get(text.lower(), text)
