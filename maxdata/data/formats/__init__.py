"""The file formats. Names and contents are tried in this order, so the most tolerant format comes last."""

from maxdata.data.formats.archives import Tar, Zip, ZipOfLines
from maxdata.data.formats.arrayrecord import ArrayRecord
from maxdata.data.formats.arrow import Arrow, ArrowStream
from maxdata.data.formats.base import FORMATS, File, Format, Part, ReadOptions
from maxdata.data.formats.datatrove import Datatrove
from maxdata.data.formats.delimited import Csv, Tsv
from maxdata.data.formats.json_array import JsonArray
from maxdata.data.formats.jsonl import JsonLines
from maxdata.data.formats.mds import HashedMds, Mds
from maxdata.data.formats.megatron import Megatron
from maxdata.data.formats.parquet import Parquet
from maxdata.data.formats.records import BadRecord, DamagedFile, IdsInPlace, Record
from maxdata.data.formats.text import Text, TextLines
from maxdata.data.formats.tfrecord import TfRecord
from maxdata.data.formats.token_files import TokenFile
from maxdata.data.formats.wet import Wet
from maxdata.data.formats.wikiextractor import WikiExtractor

__all__ = ["FORMATS", "BadRecord", "DamagedFile", "File", "Format", "IdsInPlace", "Part", "ReadOptions", "Record"]

_BUILT_IN = (
    ArrayRecord(),
    Parquet(),
    Arrow(),
    ArrowStream(),
    Csv(),
    Tsv(),
    TfRecord(),
    Mds(),
    HashedMds(),
    Megatron(),
    Datatrove(),
    JsonLines(),
    JsonArray(),
    TokenFile(),
    Zip(),
    ZipOfLines(),
    Tar(),
    Wet(),
    WikiExtractor(),
    Text(),
    TextLines(),
)

FORMATS.update({format.name: format for format in _BUILT_IN})
