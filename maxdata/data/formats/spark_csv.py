r"""Spark's CSV dialect. Within a quoted cell it writes a quote as \" and a backslash as \\; elsewhere, as they are."""

import re
from collections.abc import Iterable, Iterator

_EDGE = r"[^,;\t|\r\n]"
_TABLE = rf'(?:[^"]++|(?<!{_EDGE})"(?:{{}})*+(?:"(?!{_EDGE})|\\?\Z))*+'
_DOUBLED = re.compile(_TABLE.format(r'[^"]++|""'))
_ESCAPED = re.compile(_TABLE.format(r'[^"\\]++|\\.'), re.DOTALL)
_DOUBLED_QUOTE = re.compile(rf'(?<={_EDGE})""|""(?={_EDGE})')  # Not an empty cell.
_QUOTED = re.compile(r'"((?:[^"\\]++|\\.?)*+)("?)', re.DOTALL)
_ESCAPE = re.compile(r'\\(["\\])')


def has_backslash_escapes(head: str, is_from_spark: bool) -> bool:
    """Spark can be told to double quotes instead, and its files can be renamed, so the content counts first."""
    if is_from_spark:
        return not (_DOUBLED_QUOTE.search(head) and _DOUBLED.fullmatch(head))
    return '\\"' in head and not _DOUBLED.fullmatch(head) and bool(_ESCAPED.fullmatch(head))


def with_doubled_quotes(lines: Iterable[str]) -> Iterator[str]:
    """The same lines in the usual dialect. Python's `escapechar` would also take backslashes out of plain cells."""
    is_open = False  # A quoted cell goes on from the line before.

    def translate(cell: re.Match[str]) -> str:
        nonlocal is_open
        is_open = not cell[2]
        return '"' + _ESCAPE.sub(lambda escape: '""' if escape[1] == '"' else "\\", cell[1]) + cell[2]

    for line in lines:
        yield _QUOTED.sub(translate, '"' + line)[1:] if is_open else _QUOTED.sub(translate, line)
