"""Decides which of the files in a folder or glob are data to train on."""

import dataclasses
import functools
import glob
import itertools
import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from maxdata.data.formats import FORMATS, File
from maxdata.data.formats.content import format_by_name, plain_name
from maxdata.data.formats.file_list import is_list
from maxdata.data.formats.names import held_out_names, is_leftover, is_note, is_side_file, is_spark_part
from maxdata.errors import DataError
from maxdata.log import logger
from maxdata.storage import Entry, is_url, join

# Dolma and RedPajama keep these beside `documents`, with a record about each document.
_ANNOTATIONS = re.compile(r"(.*/|)(attributes|quality_signals|minhash|duplicates)/.*\.(jsonl?|parquet)(\.\w+)?")
_HADOOP_PART = re.compile(r"part-([mr]-)?\d+[^/]*")
_MANY_FORMATS = 3
_PROSE = (".txt", ".text", ".md", ".rst", ".html", ".htm")


@dataclasses.dataclass(frozen=True)
class Selection:
    root: str
    kept: Sequence[File]  # By a run that has begun. They count as neighbours, and are never left out.

    def without_side_files(self, pattern: str, entries: dict[str, Entry]) -> dict[str, Entry]:
        """A file that is named on its own stays."""
        names = [name for name in entries if is_list(name) or is_side_file(name)]
        others = entries.keys() - names | {file.name for file in self.kept}
        documents = _notes_that_are_data(pattern, others, names) if any(map(is_note, names)) else set()
        names += sorted(entries.keys() & _annotations(others))
        names = [name for name in names if name not in documents and join(self.root, name) != pattern]
        self._tell(names, "describes the data")
        left_out = {*names, *(_empty_parts(entries) if len(others) > 1 else ())}
        return {name: entry for name, entry in entries.items() if name not in left_out} if left_out else entries

    def without_held_out_splits(self, files: list[File]) -> list[File]:
        everything = [*files, *self.kept]
        texts = {file.name for file in everything if file.format in ("text", "text-lines")}
        held_out = set(held_out_names([file.name for file in everything], texts))
        names = [file.name for file in files if file.name in held_out]
        self._tell(names, "is named as a test or validation split", " To train on it, make it a source of its own.")
        return [file for file in files if file.name not in held_out]

    def without_evaluation_files(self, files: list[File], paths: Collection[str]) -> list[File]:
        """`paths` are the real ones of the files named for evaluation. If there are no others, the user means these."""
        is_shared = [path in paths for path in real_paths(self.root, [file.name for file in files] if paths else [])]
        if not any(is_shared) or (all(is_shared) and not self.kept):
            return files
        self._tell([file.name for file in itertools.compress(files, is_shared)], "is named for evaluation")
        return [file for file, shared in zip(files, is_shared, strict=True) if not shared]

    def _tell(self, names: Sequence[str], reason: str, advice: str = "") -> None:
        if names:
            more = f" So are {len(names) - 1} more, up to {join(self.root, names[-1])}." if len(names) > 1 else ""
            logger.warning(f"{join(self.root, names[0])} is left out, because it {reason}.{more}{advice}")


def _empty_parts(entries: dict[str, Entry]) -> Iterator[str]:
    """Spark and Hadoop write 0 bytes for an empty partition. Of a binary format, that is still a failed copy."""
    for name in (name for name, entry in entries.items() if not entry.size):
        folder, base = posixpath.split(name)
        is_part = is_spark_part(name) or (_HADOOP_PART.match(base) and posixpath.join(folder, "_SUCCESS") in entries)
        if is_part and base.endswith((".json", ".jsonl", ".csv", ".tsv")):
            yield name


def _notes_that_are_data(pattern: str, others: Collection[str], names: Sequence[str]) -> set[str]:
    """A README is one more document where the glob asks for its kind, or deep in a tree of documents or code."""
    is_text = all(format_by_name(name) in (None, FORMATS["text"]) for name in others)
    is_tree = is_text and (not others or not all(plain_name(name).endswith(".txt") for name in others))
    is_tree = is_tree and (not others or any("." in plain_name(name) for name in others))
    ending = posixpath.splitext(pattern)[1] if glob.has_magic(posixpath.basename(pattern)) else ""
    return {
        name
        for name in filter(is_note, names)
        if ("/" in name and is_tree) or (ending and name.endswith(ending) and ("/" in name or ending != ".txt"))
    }


def _annotations(names: Collection[str]) -> list[str]:
    """Also the table of documents' places that Dolma's tokenizer writes beside each .npy."""
    corpora = {name[: f"/{name}".index("/documents/")] for name in names if "/documents/" in f"/{name}"}
    found = filter(None, map(_ANNOTATIONS.fullmatch, names)) if corpora else ()
    tables = (f"{name.removesuffix('.npy')}.csv.gz" for name in names if name.endswith(".npy"))
    return [match[0] for match in found if match[1] in corpora] + [name for name in tables if name in names]


def real_paths(root: str, names: Iterable[str]) -> Iterator[str]:
    """A file has the same one whatever links lead to it."""
    real_folder = functools.cache(os.path.realpath)
    for path in (join(root, name) for name in names):
        if is_url(path):
            yield path
        else:
            folder, base = os.path.split(path)
            yield os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), base)


def refuse_strays(root: str, files: Sequence[File]) -> None:
    files = [file for file in files if file.size]
    leftovers = [file.name for file in files if is_leftover(file.name)]
    if 0 < 2 * len(leftovers) <= len(files):
        raise DataError(
            f"{join(root, leftovers[0])} looks like a backup, a log or an unfinished download.\n"
            "Move it away, use a glob that leaves it out, or name all files in a .list."
        )
    kind_of = {name: FORMATS[name].kind for name in {file.format for file in files}}
    kinds = [kind_of[file.format] for file in files]
    if set(kinds) == {"text"}:
        kinds = _kinds_of_text(files)
    if len(counts := Counter(kinds)) < 2:
        return
    if _is_a_collection(files, counts):
        shown = ", ".join(f"{count} {kind}" for kind, count in counts.most_common())
        logger.warning(f"All these files of {root} are read: {shown}. A glob leaves out what is no data.")
        return
    for_training = {kind for kind, file in zip(kinds, files, strict=True) if plain_name(file.name).startswith("train.")}
    main = max(counts, key=lambda kind: (kind != "text" and kind in for_training, counts[kind], kind != "text"))
    strays = [(kind, file) for kind, file in zip(kinds, files, strict=True) if kind != main]
    example = files[kinds.index(main)].name
    endings = re.search(r"(\.[A-Za-z][A-Za-z_]*\d?){1,2}$", example)
    advice = f", such as {join(root, '**/*' + endings[0])}" if endings else ""
    more = f", and so are {len(strays) - 1} more" if len(strays) > 1 else ""
    raise DataError(
        f"{join(root, strays[0][1].name)} ({strays[0][0]}) is of another kind than the {counts[main]} {main} file(s) "
        f"beside it{more}.\nIf it is no data, move it away or use a glob{advice}. "
        "If it is, make each kind a source of its own, or name all files in a .list."
    )


def _is_a_collection(files: Sequence[File], counts: Counter[str]) -> bool:
    """Where records come in many formats and none prevails, a file that is named as data is no stray."""
    records = [count for kind, count in counts.items() if kind != "text"]
    if len(records) < _MANY_FORMATS or 3 * max(records) > 2 * sum(records):
        return False
    return all(
        plain_name(file.name).endswith(".txt") if file.format == "text" else not FORMATS[file.format].is_archive
        for file in files
    )


def _kinds_of_text(files: Sequence[File]) -> list[str]:
    """Source code has files of many endings. Among .txt files, a script or a key stands out."""
    if all(file.name.endswith(".txt") for file in files):
        return [".txt"]
    names = [plain_name(file.name) for file in files]
    sizes = [file.size for name, file in zip(names, files, strict=True) if name.endswith(".txt")]
    is_nearly_all = 2 * len(sizes) == len(files) and sum(sizes) > 0.9 * sum(file.size for file in files)
    if 2 * len(sizes) <= len(files) and not is_nearly_all:
        return ["text"]
    return [".txt" if name.endswith(_PROSE) else "text" for name in names]
