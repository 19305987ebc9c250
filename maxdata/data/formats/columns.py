"""Turns pyarrow's columns into records, for Parquet and Arrow."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from maxdata.data.formats.base import Part, ReadOptions
from maxdata.data.formats.records import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, DamagedFile, Record
from maxdata.errors import DataError

Paths = dict[str, tuple[str, ...]]  # For each column that is asked for, the names of the fields that lead to it.

_DEEPEST_LISTED = 8


class _Watched:
    """Keeps what a file raised, since pyarrow tells damage as an OSError too."""

    closed = False

    def __init__(self, file: Any) -> None:
        self._file = file
        self.failure: Exception | None = None

    def read(self, size: int = -1) -> Any:
        try:
            return self._file.read(size)
        except (OSError, DamagedFile) as error:
            self.failure = error
            raise

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._file.seek(offset, whence))

    def tell(self) -> int:
        return int(self._file.tell())

    def close(self) -> None:
        """That is left to whoever opened it."""


@contextlib.contextmanager
def for_pyarrow(file: Any, path: str, kind: str) -> Iterator[Any]:
    """Within this, the file's own errors pass as they are, and all that pyarrow finds is damage."""
    import pyarrow as pa

    watched = _Watched(file)
    try:
        yield pa.PythonFile(watched, "r")
    except MemoryError:  # This depends on the host, so it cannot be skipped.
        raise DataError(f"There is not enough memory to read {path}. It may be damaged.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise watched.failure or DamagedFile(f"it is cut short, altered or not {kind} ({cause})") from None


def whole_file(part: Part) -> Part:
    """The same for all parts of a file, so that what they share can be memoised."""
    return Part(part.path, file=part.file)


def repeated_column(column: str) -> BadRecord:
    return BadRecord(f"it has several columns called {column!r}; rename all but one", "missing_column")


def find_columns(schema: Any, options: ReadOptions) -> Paths | BadRecord:
    """Or what is wrong with every record."""
    paths: Paths = {}
    for column in options.columns_among(schema.names):
        paths[column] = (column,) if column in schema.names else tuple(column.split("."))
        fields = list(schema)
        for name in paths[column]:
            found = [field for field in fields if field.name == name]
            if len(found) > 1:
                return repeated_column(column)
            if not found:
                return options.missing(column, _dotted_names(schema))
            fields = _fields_of(found[0])
    return paths


def _fields_of(field: Any) -> list[Any]:
    import pyarrow as pa

    return list(field.type) if pa.types.is_struct(field.type) else []


def _dotted_names(fields: Any, depth: int = 0) -> Iterator[str]:
    for field in fields:
        inner = _fields_of(field) if depth < _DEEPEST_LISTED else []
        yield from [f"{field.name}.{name}" for name in _dotted_names(inner, depth + 1)] or [field.name]


def records_of(batch: Any, paths: Paths, options: ReadOptions) -> Iterator[Record]:
    """One row at a time, because rows that share a dictionary's value can be far larger than their batch."""
    import pyarrow as pa

    batch.validate()
    for array in batch.columns:  # A wrong offset would crash the process. Wrong UTF-8 spoils only its own record.
        as_bytes = _without_text(array.type)
        (array if as_bytes == array.type else array.view(as_bytes)).validate(full=True)
    arrays = [_column(batch, path) for path in paths.values()]
    value = _value_without_nulls if options.use_sft and options.columns else _value
    readers = [
        _ids if options.wants_ids and _holds_ids(array.type) else _parsing_json(value, array.type) for array in arrays
    ]
    may_be_too_large = batch.get_total_buffer_size() > MAX_RECORD_BYTES
    for row in range(batch.num_rows):
        if may_be_too_large and _bytes_in_row(arrays, row) > MAX_RECORD_BYTES:
            yield TOO_LARGE
            continue
        record: Any = {}
        try:
            for column, array, read in zip(paths, arrays, readers, strict=True):
                record[column] = read(array[row])
        except UnicodeDecodeError as error:
            record = BadRecord(f"column {column!r} is not valid UTF-8 at byte {error.start}")
        except (ValueError, OverflowError, KeyError, pa.ArrowNotImplementedError) as error:  # Such as the year 10000.
            record = BadRecord(f"column {column!r} holds a value that Python cannot represent ({error})")
        yield record


def _column(batch: Any, path: Sequence[str]) -> Any:
    import pyarrow as pa

    array = batch.column(path[0])
    for name in path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]  # Unlike `field`, it is null where the struct is.
    return array.storage if isinstance(array, pa.ExtensionArray) and not _is_json(array.type) else array


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _parsing_json(read: Callable[[Any], Any], kind: Any) -> Callable[[Any], Any]:
    """`datasets` keeps values of mixed shapes as text of the JSON type, at any depth."""

    def parsed(value: Any, kind: Any) -> Any:
        if isinstance(value, list) and hasattr(kind, "value_type"):
            return [parsed(item, kind.value_type) for item in value]
        if isinstance(value, dict):
            return {name: parsed(item, kind.field(name).type) for name, item in value.items()}
        with contextlib.suppress(ValueError, RecursionError):  # It leaves plain text as it is.
            return json.loads(value) if _is_json(kind) and isinstance(value, str) else value
        return value

    return (lambda scalar: parsed(read(scalar), kind)) if "arrow.json" in str(kind) else read


def _without_text(kind: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_without_text(field.type)) for field in kind])
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        make_list = pa.list_ if pa.types.is_list(kind) else pa.large_list
        return make_list(kind.value_field.with_type(_without_text(kind.value_type)))
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_text(kind.value_type), kind.ordered)
    binary = {pa.string().id: pa.binary(), pa.large_string().id: pa.large_binary()}
    return pa.binary_view() if pa.types.is_string_view(kind) else binary.get(kind.id, kind)


def _holds_ids(kind: Any) -> bool:
    import pyarrow as pa

    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and pa.types.is_integer(
        kind.value_type
    )


def _ids(scalar: Any) -> Any:
    ids = scalar.values
    return scalar.as_py() if ids is None or ids.null_count else ids.to_numpy().copy()  # A view would pin the batch.


def _value(scalar: Any) -> Any:
    return scalar.as_py()


def _value_without_nulls(scalar: Any) -> Any:
    """A struct has the fields of all rows, and a template would print those that this row's tools never had."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: pruned(inner) for name, inner in value.items() if inner is not None}
        return list(map(pruned, value)) if isinstance(value, list) else value

    return pruned(scalar.as_py())


def _bytes_in_row(arrays: list[Any], row: int) -> int:
    import pyarrow as pa

    total = 0
    for array in arrays:
        scalar = array[row].value if isinstance(array, pa.DictionaryArray) else array[row]
        if scalar.is_valid:
            total += scalar.as_buffer().size if isinstance(scalar, pa.BinaryScalar) else array.slice(row, 1).nbytes
    return total
