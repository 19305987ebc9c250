"""What a file's name says of its purpose: that it describes the data, or which split it belongs to."""

import re
from collections.abc import Collection

from maxdata.data.formats.compression import SUFFIX
from maxdata.errors import DataError

SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}

_NOTES = re.compile(r"(README|LICEN[SC]E)(\.\w+)?|(?i:readme\.(md|txt|rst))")
_SIDE_FILES = re.compile(
    rf"{_NOTES.pattern}|_SUCCESS|_(common_)?metadata|(dataset_infos?|features)\.json|_(started|committed)_\w+"
    r"|meta\.pkl|(MD5|SHA\d+)SUMS(\.txt)?|Thumbs\.db|desktop\.ini"
)
_SIDE_ENDINGS = (".md5", ".sha1", ".sha256", ".sha512", ".crc", "_$folder$")
_SIDE_FOLDERS = re.compile(r"(^|/)(_temporary|_spark_metadata|__MACOSX)/")  # Spark keeps unfinished copies in one.
_SPARK_PART = re.compile(r"(^|/)part-\d{5,}-([^/]*[-.])?c\d{3,}(\.[^/]*)?$")

_HELD_OUT = f"{SPLIT_WORDS['validation']}|{SPLIT_WORDS['test']}|heldout|holdout|held[-_]out"
_HINT = re.compile("val|dev|test|out")  # Quicker to look for than the words.
_TRAINING_WORD = re.compile(rf"(?<![a-z])({SPLIT_WORDS['train']})(set)?(?![a-z])")
_HELD_OUT_WORD = re.compile(rf"(?<![a-z])({_HELD_OUT})(set)?(?![a-z])")
_ONLY_HELD_OUT = re.compile(rf"(split=)?({_HELD_OUT})([-_. ]?(set|split|data|part|shard|of|\d+))*(\.\w+)?")
_SHORT_CODE_ENDINGS = "py|js|ts|go|rs|rb|sh|md|cc|hh|cu|hs|kt|jl|ex|vb|mm|pm"  # Other such endings are languages.
_PLAIN_TEXT = re.compile(
    rf"(^|/)[^./]*$|\.(txt|text|raw|tokens|src|tgt|source|target|(?!{_SHORT_CODE_ENDINGS})[a-z]{{2}})$"
)
_LEFTOVER = re.compile(r"(~|\.(bak|orig|tmp|part|partial|crdownload|incomplete))$|(^|/)(wget-log(\.\d+)?|nohup\.out)$")
_FEW_NAMES = 3


def is_note(name: str) -> bool:
    """A README or a licence, which describes most corpora and is part of some."""
    return bool(_NOTES.fullmatch(name.rpartition("/")[2]))


def is_side_file(name: str) -> bool:
    folder, _, base = name.rpartition("/")
    return bool(
        _SIDE_FILES.fullmatch(base) or base.endswith(_SIDE_ENDINGS) or ("_" in folder and _SIDE_FOLDERS.search(name))
    )


def is_leftover(name: str) -> bool:
    """A backup, an unfinished download, or the log of one."""
    return bool(_LEFTOVER.search(name))


def is_litter(name: str) -> bool:
    """Of a file within an archive."""
    return "/." in f"/{name}" or (is_side_file(name) and not (is_note(name) and name.count("/") > 1))


def is_spark_part(name: str) -> bool:
    return bool(_SPARK_PART.search(name))


def held_out_names(names: Collection[str], texts: Collection[str]) -> list[str]:
    """Those named as a test or validation split, if there are others. `texts` are the ones read as plain text.

    Among documents and source code, "test" is an ordinary word, so a text needs more evidence than a file of records.
    """
    hinted = {name: SUFFIX.sub("", name.lower()) for name in names if _HINT.search(name.lower())}
    steps = {name: step for name, path in hinted.items() if (step := _held_out_step(path))}
    if not steps:
        return []
    # All at once, since there may be millions of names, of few shapes.
    others = set(_shape("\n".join(name for name in names if name not in steps).lower()).splitlines())
    others = {SUFFIX.sub("", shape) for shape in others}
    has_training = any(map(_TRAINING_WORD.search, others))
    training = {_TRAINING_WORD.sub("\0", shape) for shape in others}
    training_folders = {shape[: shape.index("\0/") + 2] for shape in training if "\0/" in shape}
    has_splits = any(map(_ONLY_HELD_OUT.fullmatch, steps.values()))
    is_prose = 2 * sum(bool(_PLAIN_TEXT.search(SUFFIX.sub("", name.lower()))) for name in texts) > len(texts)

    def is_held_out(name: str) -> bool:
        shape = _HELD_OUT_WORD.sub("\0", _shape(hinted[name]))
        is_only_that = bool(_ONLY_HELD_OUT.fullmatch(steps[name]))
        has_twin = shape in training or re.sub("[-_. ]\0", "", shape) in others
        if name not in texts:
            return has_training or is_only_that or has_twin or (has_splits and bool(_HELD_OUT_WORD.match(steps[name])))
        is_beside_training = shape[: shape.find("\0/") + 2] in training_folders
        is_one_of_few = is_only_that and "/" not in name and len(others) <= _FEW_NAMES
        return is_prose and bool(_PLAIN_TEXT.search(hinted[name])) and (has_twin or is_beside_training or is_one_of_few)

    return list(filter(is_held_out, steps)) if others else []


def _held_out_step(path: str) -> str | None:
    """The innermost component that names a split decides."""
    for step in reversed(path.split("/")):
        if _TRAINING_WORD.search(step):
            return None
        if _HELD_OUT_WORD.search(step):
            return step
    return None


def _shape(path: str) -> str:
    return re.sub(r"\d(?<!\.[bl]z\d)\d*", "0", path)  # Not the digit of .bz2 or .lz4.


class MemberNames:
    """Refuses an archive that holds several splits: training and evaluation would each read all of it."""

    def __init__(self, archive: str) -> None:
        self._archive = archive
        self._examples: dict[tuple[bool, bool], str] = {}

    def add(self, name: str) -> None:
        path = SUFFIX.sub("", name.lower())
        sort = (bool(_held_out_step(path)), bool(_TRAINING_WORD.search(path)))
        if is_litter(name) or (sort in self._examples and not sort[0]):
            return
        self._examples[sort] = name
        names = list(self._examples.values())
        records = re.compile(r"\.(jsonl?|ndjson|[ct]sv|tfrecords?)\b", re.IGNORECASE)
        texts = [each for each in names if not records.search(each)]
        has_training = any(is_training for _, is_training in self._examples)
        if held := [each for each in held_out_names(names, texts) if has_training or each not in texts]:
            raise DataError(
                f"{self._archive} holds {held[0]}, which is named as evaluation data, along with other files.\n"
                "Unpack it, and name the files of each split."
            )
