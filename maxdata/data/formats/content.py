"""Tells one file's format from its name and its first bytes."""

import contextlib
import re

from maxdata.data.formats.base import FORMATS, Format, Part
from maxdata.data.formats.compression import SUFFIX
from maxdata.data.formats.json_array import holds_array
from maxdata.data.formats.misnamed import records_behind_text
from maxdata.data.formats.records import DamagedFile
from maxdata.errors import DataError

HEAD_BYTES = 4096
POINTER_BYTES = range(126, 142)  # The sizes that a Git LFS pointer can have.

_UNREAD_NAMES = re.compile(r"\.(7z|rar|xlsx?|docx?|pdf|pkl|idx)(-\d[\w-]*)?$")


def plain_name(path: str) -> str:
    """The last component in lower case, less any ending such as .gz."""
    return SUFFIX.sub("", path.rpartition("/")[2].lower())


def format_by_name(path: str) -> Format | None:
    name = plain_name(path)
    return next((format for format in FORMATS.values() if re.search(format.file_names, name)), None)


def format_of(path: str, head: bytes, given: Format | None, named: Format | None) -> Format:
    """`given` is the user's word. For an archive, it is about the files within."""
    refuse_pointer(path, head)
    fitting = [format for format in FORMATS.values() if format.recognises(head)]
    if given:
        return next((format for format in fitting if format.is_archive), named or given)
    if signed := [format for format in fitting if format.has_signature]:
        return named if named in signed else signed[0]
    name = plain_name(path)
    format = named or (fitting[0] if fitting and not _UNREAD_NAMES.search(name) else None)
    if format is None:
        raise DataError(
            f"{path} is not in a format that maxdata reads ({', '.join(sorted(FORMATS))}).\n"
            "Narrow the pattern to leave it out, or set grain_file_type if its name misleads."
        )
    if format is FORMATS["text"]:
        return records_behind_text(name, head) or format
    return FORMATS["json"] if format is FORMATS["jsonl"] and holds_array(name, head) else format


def read_head(part: Part) -> bytes:
    with contextlib.suppress(DamagedFile), part.open_stream() as stream:  # Told after the records before it.
        return stream.read(HEAD_BYTES)
    return b""


def refuse_pointer(path: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise DataError(f"{path} is only a Git LFS pointer to the data. Run `git lfs pull` there.")
