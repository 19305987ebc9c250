"""What a format's reader yields, and how it tells a fault."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

MAX_RECORD_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class BadRecord:
    """A fault that the record's bytes alone determine, so every host would skip it alike."""

    reason: str
    kind: str = "unreadable"  # What the accounting counts it as.


class DamagedFile(Exception):
    """The bytes allow no further record of this part to be read. `reason` follows the words "FILE is damaged: "."""

    def __init__(self, reason: str, is_cut_short: bool = False) -> None:
        """`is_cut_short` says that the records so far are sound."""
        super().__init__(reason)
        self.reason, self.is_cut_short = reason, is_cut_short


@dataclasses.dataclass(frozen=True)
class IdsInPlace:
    """Token ids that lie in the file just so, from byte `offset` on. The cache then keeps no copy of them."""

    ids: np.ndarray
    offset: int


# Named fields; or, in a format that has none, the text or the ids.
Record = Mapping[str, Any] | str | IdsInPlace | BadRecord

TOO_LARGE = BadRecord(f"it is larger than {MAX_RECORD_BYTES >> 20} MiB; cut it into several documents", "too_large")


def missing_column(column: str, present: Iterable[str], key: str) -> BadRecord:
    names = ", ".join(map(repr, sorted(present)))[:300] or "none"
    return BadRecord(f"it has no column {column!r}. Its columns are {names}; name one in {key}", "missing_column")
