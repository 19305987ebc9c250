"""Finds the files that go with those that a pattern matched."""

import dataclasses
import errno
import glob
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from maxdata.errors import is_outage
from maxdata.storage import Entry, describe, is_url, join
from maxdata.storage.clients import CONNECTIONS

_T = TypeVar("_T")


def find(root: str, name: str, entries: dict[str, Entry], is_guess: bool = False) -> Entry | None:
    """For a guessed name, a refusal is a no as well: servers answer so for what they do not have."""
    try:
        return entries.get(name) or dataclasses.replace(describe(join(root, name)), name=name)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR) or (is_guess and not is_outage(error)):
            return None
        raise


def unmatched_name(root: str, pattern: str, entries: dict[str, Entry]) -> str | None:
    """The pattern relative to `root`, if it is a plain name at which nothing was found."""
    name = pattern.removeprefix(root).strip("/")
    return name if name and not entries and not glob.has_magic(name) else None


def for_each(root: str, function: Callable[[str], _T], names: Iterable[str]) -> list[_T]:
    """Many at once, if they lie in a store."""
    if not is_url(root):
        return list(map(function, names))
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(function, names))
