"""ArrayRecord files of tf.Example, as MaxText reads them."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from maxdata.data.formats.base import Format, Part
from maxdata.data.formats.records import DamagedFile, Record

_RIEGELI_SIGNATURE = bytes.fromhex("83af70d10d884a3f")


class ArrayRecord(Format):
    name = "arrayrecord"
    file_names = re.compile(r"\.array_?record([-_.]?\d[\w-]*)?$")
    divisible, streamed, compressible, has_signature = True, False, False, True

    def recognises(self, head: bytes) -> bool:
        return head.startswith(_RIEGELI_SIGNATURE)

    def read(self, part: Part) -> Iterator[Record]:
        from maxdata.data.formats.tf_example import parse_example  # Keeps protobuf out of other runs' start-up.

        with _opened(part.path) as reader:
            start, stop = part.range_of(reader.num_records())
            return map(parse_example, reader.read(start, stop) if start < stop else [])

    def records_before(self, part: Part) -> int:
        with _opened(part.path) as reader:
            return part.range_of(reader.num_records())[0]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    open(path, "rb").close()  # So that a missing permission is told as one, not as damage.
    try:
        reader = ArrayRecordReader(path, "readahead_buffer_size:0,max_parallelism:0")
        # A file that was cut short reports no records rather than an error; closing it tells why.
        with contextlib.closing(reader):
            if not reader.ok():
                raise RuntimeError("its index cannot be read")
            yield reader
    except RuntimeError as error:
        raise DamagedFile(f"it is cut short, altered or not an ArrayRecord file ({str(error)[:200]})") from None
