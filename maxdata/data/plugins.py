"""Formats and transforms of the user's own."""

import functools
import hashlib
import inspect
import runpy
from collections.abc import Iterable
from typing import Any, TypeVar

from maxdata.data.extraction import Transform
from maxdata.data.formats import FORMATS, Format
from maxdata.errors import ConfigError

_FormatClass = TypeVar("_FormatClass", bound=type[Format])
_Transform = TypeVar("_Transform", bound=Transform)

_BUILT_IN = frozenset(FORMATS)
_transforms: dict[str, Transform] = {}
_digests: dict[int, str] = {}


def register_format(format: _FormatClass) -> _FormatClass:
    """A class decorator. The format is tried before the built-in ones."""
    instance = format()
    if not all(hasattr(instance, attribute) for attribute in ("name", "file_names")) or instance.name in _BUILT_IN:
        raise ConfigError(
            f"{format.__name__} needs `file_names`, and a `name` other than {', '.join(sorted(_BUILT_IN))}."
        )
    others = {name: other for name, other in FORMATS.items() if name != instance.name}
    FORMATS.clear()
    FORMATS.update({instance.name: instance} | others)
    _digests[id(instance)] = _digest_of(format.read)
    return format


def register_transform(transform: _Transform) -> _Transform:
    """A decorator. `record_transform`, or a source's `transform`, names the function."""
    _transforms[transform.__name__] = transform
    _digests[id(transform)] = _digest_of(transform)
    return transform


def find_transform(name: str) -> Transform:
    if name not in _transforms:
        raise ConfigError(
            f"No transform named {name} is registered; there are: {', '.join(_transforms) or 'none'}.\n"
            "Name the Python file that registers it in plugins."
        )
    return _transforms[name]


def code_digest(registered: Iterable[Any]) -> str:
    return "".join(_digests.get(id(thing), "") for thing in registered)


@functools.cache
def load_plugin(path: str) -> None:
    try:
        runpy.run_path(path)
    except Exception as error:
        raise ConfigError(f"plugins: {path} failed with {error!r}") from error


def _digest_of(function: Any) -> str:
    """Of the whole file, since the function may use anything in it. So an edit does not meet old blocks."""
    code = inspect.unwrap(function).__code__
    try:
        with open(code.co_filename, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:  # A notebook's cell.
        constants = [constant for constant in code.co_consts if not inspect.iscode(constant)]
        return hashlib.sha256(repr((code.co_code, code.co_names, constants)).encode()).hexdigest()
