"""The file formats, and how a file's format is told."""

import re

from maxdata.data.formats.arrayrecord import ArrayRecord
from maxdata.data.formats.base import BadRecord, Format, Part, Record
from maxdata.data.formats.jsonl import JsonLines
from maxdata.data.formats.text import Text
from maxdata.errors import ConfigError, DataError

__all__ = ["FORMATS", "BadRecord", "Format", "Part", "Record", "check_file_type", "detect_format"]

# Content is tried in this order, so the most tolerant format comes last.
FORMATS: dict[str, Format] = {format.name: format for format in (ArrayRecord(), JsonLines(), Text())}

_UNREAD_NAMES = re.compile(
    r"\.(gz|zstd?|bz2|xz|zip|tar|parquet|arrow|csv|tsv|tfrecords?|mds|bin|idx|list)(-\d[\w-]*)?$"
)


def check_file_type(file_type: str) -> None:
    if file_type and file_type not in FORMATS:
        raise ConfigError(f"grain_file_type={file_type} is not one that maxdata reads: {', '.join(FORMATS)}.")


def detect_format(path: str, file_type: str) -> str:
    """The name of the file's format. Opens the file only if neither `file_type` nor its name tells."""
    if file_type:
        check_file_type(file_type)
        return file_type
    name = path.lower()
    for format in FORMATS.values():
        if format.file_names.search(name):
            return format.name
    if not _UNREAD_NAMES.search(name):
        with open(path, "rb") as file:
            head = file.read(4096)
        for format in FORMATS.values():
            if format.recognises(head):
                return format.name
    raise DataError(
        f"{path} is not in a format that maxdata reads ({', '.join(FORMATS)}; not compressed).\n"
        "Narrow the pattern to leave it out, or set grain_file_type if its name misleads."
    )
