"""Parquet. A file's row groups are shared out among its parts by their number, so a part may have none."""

import contextlib
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from maxdata.data.formats.base import Format, Part, ReadOptions
from maxdata.data.formats.columns import Paths, find_columns, for_pyarrow, records_of, whole_file
from maxdata.data.formats.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, DamagedFile, Record

_KIND = "a Parquet file"
_BATCH_BYTES = 2**20
_MOST_BATCH_ROWS = 256
_READ_BYTES = 2**18
_BYTES_PER_ID = 4


class Parquet(Format):
    name = "parquet"
    file_names = re.compile(r"\.(parquet|parq|pq)([-_.]?\d[\w-]*)?$")
    divisible, compressible, has_signature = True, False, True

    def recognises(self, head: bytes) -> bool:
        return head.startswith(b"PAR1\x15")

    def read(self, part: Part) -> Iterator[Record]:
        import pyarrow.parquet as pq

        rows = _rows_by_group(whole_file(part))
        groups = [group for group in range(*part.range_of(len(rows))) if rows[group]]
        if not groups:
            return
        footer = _footer(whole_file(part))
        with part.open() as file, for_pyarrow(gate := _Gate(file), part.path, _KIND) as source:
            table = pq.ParquetFile(
                source, metadata=footer, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            paths = find_columns(table.schema_arrow, part.options)
            for group in groups:
                if isinstance(paths, BadRecord):
                    yield from itertools.repeat(paths, rows[group])
                else:
                    yield from _read_group(table, gate, group, paths, part.options)

    def most_parts(self, part: Part) -> int:
        return len(_rows_by_group(whole_file(part))) or 1

    def records_before(self, part: Part) -> int:
        rows = _rows_by_group(whole_file(part))
        return sum(rows[: part.range_of(len(rows))[0]])


class _Gate:
    """A file that can stop pyarrow at its first read."""

    class Reached(Exception):
        pass

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.seek, self.tell = file, file.seek, file.tell
        self._is_shut = False

    def read(self, size: int) -> bytes:
        if self._is_shut:
            raise self.Reached
        return self._file.read(size)

    @contextlib.contextmanager
    def shut(self) -> Iterator[None]:
        self._is_shut = True
        with contextlib.suppress(self.Reached):
            yield
        self._is_shut = False


@functools.lru_cache(maxsize=32)  # A footer can take megabytes.
def _footer(part: Part) -> Any:
    import pyarrow.parquet as pq

    with part.open() as file, for_pyarrow(file, part.path, _KIND) as source:
        return pq.read_metadata(source)


@functools.lru_cache(maxsize=2**14)
def _rows_by_group(part: Part) -> tuple[int, ...]:
    footer = _footer(part)
    rows = tuple(footer.row_group(group).num_rows for group in range(footer.num_row_groups))
    if sum(rows) != footer.num_rows or min(rows, default=0) < 0:
        raise DamagedFile(f"its footer counts {footer.num_rows} rows, but its row groups count {sum(rows)}")
    return rows


def _read_group(table: Any, gate: _Gate, group: int, paths: Paths, options: ReadOptions) -> Iterator[Record]:
    described = table.metadata.row_group(group)
    leaves = [
        leaf
        for leaf, leaf_path in enumerate(table.reader.column_paths)
        if any(tuple(leaf_path[: len(path)]) == path for path in paths.values())
    ]
    # `column` aborts the process if a chunk's metadata is altered. A reader raises instead, before it reads a page.
    with gate.shut():
        next(table.reader.iter_batches(1, [group], leaves, use_threads=False), None)
    chunks = map(described.column, leaves)
    size = sum(max(chunk.total_uncompressed_size, chunk.num_values * _BYTES_PER_ID) for chunk in chunks)
    if size > described.num_rows * MAX_RECORD_BYTES:
        mean = BadRecord(f"on average over row group {group}, {TOO_LARGE.reason}", TOO_LARGE.kind)
        yield from itertools.repeat(TOO_LARGE if described.num_rows == 1 else mean, described.num_rows)
        return

    # Encodings hide how large rows are, so batches start with one and follow what is seen.
    rows = 0
    for batch in table.reader.iter_batches(1, [group], leaves, use_threads=False):
        rows += batch.num_rows
        fitting = batch.num_rows * _BATCH_BYTES // (batch.get_total_buffer_size() + 1)
        table.reader.set_batch_size(max(1, min(fitting, 4 * batch.num_rows, _MOST_BATCH_ROWS)))
        yield from records_of(batch, paths, options)
    if rows != described.num_rows:
        raise DamagedFile(f"row group {group} holds {rows} rows, not {described.num_rows} as its footer says")
