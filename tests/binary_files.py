"""Writers for the binary formats, made from their layouts, and a reader without the cache."""

import bz2
import gzip
import hashlib
import itertools
import json
import os
import struct
from pathlib import Path

import cramjam
import numpy as np
from tensorboardX.record_writer import RecordWriter

from helpers import tf_example
from maxdata.config import SourceConfig
from maxdata.data.files.listing import list_files
from maxdata.data.formats import FORMATS, Part, ReadOptions
from maxdata.storage import is_url, join

CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "zstd": cramjam.zstd.compress,
    "br": lambda content: cramjam.brotli.compress(content, 1),
    "snappy": cramjam.snappy.compress_raw,
}


def write_tfrecord(path, values, compress=False):
    """With tensorboardX's writer."""
    writer = RecordWriter(str(path))
    for value in values:
        writer.write(value if isinstance(value, bytes) else tf_example(text=value))
    writer.close()
    if compress:
        Path(path).write_bytes(gzip.compress(Path(path).read_bytes()))
    return Path(path)


def mds_shard(samples, encodings):
    """A sample has each column's bytes."""
    sizes = [8 if encoding == "int" else None for encoding in encodings.values()]
    config = {"column_names": list(encodings), "column_encodings": list(encodings.values()), "column_sizes": sizes}
    pieces = [json.dumps(config).encode()]
    for sample in samples:
        lengths = [len(value) for value, size in zip(sample, sizes, strict=True) if size is None]
        pieces.append(struct.pack(f"<{len(lengths)}I", *lengths) + b"".join(sample))
    offsets = np.cumsum([len(piece) for piece in pieces]) + 4 * (len(samples) + 2)
    return np.array([len(samples), *offsets], "<u4").tobytes() + b"".join(pieces)


def write_mds(folder, texts, codec=None, per_shard=15, hashed=False):
    shards = [texts[at : at + per_shard] for at in range(0, len(texts), per_shard)]
    contents = [mds_shard([[text.encode()] for text in shard], {"text": "str"}) for shard in shards]
    return write_mds_shards(folder, contents, codec, hashed)


def write_mds_shards(folder, contents, codec=None, hashed=False):
    def described(name, content):
        hashes = {"sha256": hashlib.sha256(content).hexdigest(), "xxh64": "0"} if hashed else {}
        return {"basename": name, "bytes": len(content), "hashes": hashes}

    Path(folder).mkdir(parents=True, exist_ok=True)
    shards = []
    for number, content in enumerate(contents):
        raw = (f"shard.{number:05d}.mds", content)
        name, stored = (f"{raw[0]}.{codec}", bytes(CODECS[codec](content))) if codec else raw
        Path(folder, name).write_bytes(stored)
        shards.append({"format": "mds", "raw_data": described(*raw), "zip_data": codec and described(name, stored)})
    Path(folder, "index.json").write_text(json.dumps({"shards": shards, "version": 2}))
    return Path(folder)


def write_megatron(prefix, documents, dtype="<u2", backwards=False):
    """A document is a list of sequences. `backwards` stores the last sequence first."""
    sequences = [np.array(sequence, dtype) for document in documents for sequence in document]
    order = slice(None, None, -1 if backwards else 1)
    offsets = np.cumsum([0, *(sequence.nbytes for sequence in sequences[order])])[:-1][order]
    bounds = [0, *itertools.accumulate(map(len, documents))]
    code = {"u1": 1, "<i4": 4, "<i8": 5, "<u2": 8}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(bounds))
    tables = [np.array(list(map(len, sequences)), "<i4"), offsets.astype("<i8"), np.array(bounds, "<i8")]
    Path(f"{prefix}.idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    Path(f"{prefix}.bin").write_bytes(b"".join(sequence.tobytes() for sequence in sequences[order]))
    return Path(f"{prefix}.bin")


def flip(path, byte, bit=0):
    content = bytearray(Path(path).read_bytes())
    content[byte] ^= 1 << bit
    Path(path).write_bytes(content)


def parts_of(pattern, count=1, columns=("text",)):
    """Each file that can be cut, in `count` parts."""
    files = str(pattern) if is_url(str(pattern)) else os.path.abspath(pattern)
    root, files = list_files(SourceConfig("source", files), (), 2**20)
    counts = {file: count if FORMATS[file.format].divisible and not file.compressed else 1 for file in files}
    options = ReadOptions(columns)
    return [Part(join(root, file.name), at, n, file, options) for file, n in counts.items() for at in range(n)]


def read_part(part):
    return FORMATS[part.file.format].read(part)


def read_records(pattern, count=1, columns=("text",)):
    records = []
    for part in parts_of(pattern, count, columns):
        if not part.index:
            first = len(records)
        assert FORMATS[part.file.format].records_before(part) == len(records) - first
        records += read_part(part)
    return records


def upload(store):
    """Copies the working directory to a `Site` or a `Bucket`."""
    for path in filter(Path.is_file, Path().rglob("*")):
        store.put(path, path.read_bytes())
