"""Reads tables part by part, as the core does."""

import itertools
from pathlib import Path

from maxdata.data.formats import FORMATS, File, Part, ReadOptions

_STAMPS = itertools.count()


def parts_of(path, format, count=1, **options):
    file = File(str(path), Path(path).stat().st_size, str(next(_STAMPS)), format)
    return [Part(str(path), index, count, file, ReadOptions(**options)) for index in range(count)]


def read_table(path, format, count=1, **options):
    return [record for part in parts_of(path, format, count, **options) for record in FORMATS[format].read(part)]


def as_records(texts):
    return [{"text": text} for text in texts]
