"""Arrow IPC: the file format, which is Feather version 2, and the stream format, which `datasets` writes."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from maxdata.data.formats import arrow_messages as messages
from maxdata.data.formats.base import File, Format, Part, ReadOptions
from maxdata.data.formats.columns import Paths, find_columns, for_pyarrow, records_of, whole_file
from maxdata.data.formats.records import BadRecord, DamagedFile, Record
from maxdata.data.formats.saved_datasets import claim_shards
from maxdata.storage import Entry


class ArrowStream(Format):
    """Sequential: it has no index, and to make one would take a request to the store for each batch."""

    name, kind = "arrow_stream", "arrow"
    file_names = re.compile(r"\.arrows([-_.]?\d[\w-]*)?$")
    has_signature = True

    def recognises(self, head: bytes) -> bool:
        return re.match(rb"\xff{4}...\x00.\x00\x00\x00", head, re.DOTALL) is not None

    def read(self, part: Part) -> Iterator[Record]:
        with part.open_stream() as stream:
            yield from _read_stream(messages.stream_pieces(stream), part)
            while stream.peek(1):  # Several, joined with `cat`.
                yield from _read_stream(messages.stream_pieces(stream), part)

    def claim(self, root: str, pattern: str, entries: dict[str, Entry]) -> list[File]:
        return [File(entry.name, entry.size, entry.stamp, self.name) for entry in claim_shards(root, entries)]


class Arrow(Format):
    """A file's record batches are shared out among its parts by their number, so a part may have none."""

    name = "arrow"
    file_names = re.compile(r"\.(arrow|feather|ipc)([-_.]?\d[\w-]*)?$")
    divisible, compressible, has_signature = True, False, True

    def recognises(self, head: bytes) -> bool:
        return head.startswith(messages.FILE_MARK + b"\0\0")

    def read(self, part: Part) -> Iterator[Record]:
        footer = _footer(whole_file(part))
        if footer is None:  # Streams have the same names, and among many files only names are looked at.
            yield from ArrowStream().read(part) if part.index == 0 else ()
        elif batches := range(*part.range_of(len(footer[1]))):
            yield from _read_batches(part, batches, *footer)

    def most_parts(self, part: Part) -> int:
        return len((_footer(whole_file(part)) or ([], []))[1]) or 1

    def records_before(self, part: Part) -> int:
        offsets = (_footer(whole_file(part)) or ([], []))[1]
        return sum(_rows_at(whole_file(part), offset) for offset in offsets[: part.range_of(len(offsets))[0]])

    def claim(self, root: str, pattern: str, entries: dict[str, Entry]) -> list[File]:
        return ArrowStream().claim(root, pattern, entries)


@functools.lru_cache(maxsize=2**14)
def _footer(part: Part) -> tuple[list[int], list[int]] | None:
    with part.open() as file:
        is_file = file.read(len(messages.FILE_MARK)) == messages.FILE_MARK
        return messages.read_footer(file, part.size) if is_file else None


@functools.lru_cache(maxsize=2**16)
def _rows_at(part: Part, offset: int) -> int:
    with part.open() as file:
        return messages.header_at(file, offset).rows


def _read_batches(part: Part, batches: range, dictionaries: list[int], offsets: list[int]) -> Iterator[Record]:
    from pyarrow import ipc

    with part.open() as file, for_pyarrow(file, part.path, "an Arrow file") as source:
        for offset in dictionaries:
            messages.check_batch_at(source, offset)
        paths, selection = _select(ipc.open_file(source).schema, part.options)
        reader = ipc.open_file(source, options=selection)
        for batch in batches:
            messages.check_batch_at(source, offsets[batch])
            yield from _records(reader.get_batch(batch), paths, part.options)


def _read_stream(pieces: Iterator[bytes], part: Part) -> Iterator[Record]:
    import pyarrow as pa

    schema = next(pieces, None)
    if schema is None:
        raise DamagedFile("its Arrow stream has no schema")
    with for_pyarrow(_Joined(itertools.chain([schema], pieces)), part.path, "an Arrow stream") as source:
        paths, selection = _select(pa.ipc.read_schema(pa.py_buffer(schema)), part.options)
        for batch in pa.ipc.open_stream(source, options=selection):
            yield from _records(batch, paths, part.options)


class _Joined:
    """Pieces as a file. pyarrow never reads across the end of a header or a body."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._held = pieces, memoryview(b"")

    def read(self, size: int) -> memoryview:
        if size and not self._held:
            self._held = memoryview(next(self._pieces, b""))
        content, self._held = self._held[:size], self._held[size:]
        return content


def _select(schema: Any, options: ReadOptions) -> tuple[Paths | BadRecord, Any]:
    from pyarrow import ipc

    paths = find_columns(schema, options)
    names = schema.names[:1] if isinstance(paths, BadRecord) else {path[0] for path in paths.values()}
    fields = [index for index, name in enumerate(schema.names) if name in names]
    return paths, ipc.IpcReadOptions(included_fields=fields, use_threads=False)


def _records(batch: Any, paths: Paths | BadRecord, options: ReadOptions) -> Iterator[Record]:
    if isinstance(paths, BadRecord):
        batch.validate()  # Its number of rows, above all.
        return itertools.repeat(paths, batch.num_rows)
    return records_of(batch, paths, options)
