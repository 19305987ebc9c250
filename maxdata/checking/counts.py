"""Builds a chunk's block as training does, and counts what is in it."""

import contextlib
import dataclasses
import hashlib
import json
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from maxdata.checking.guessing import excerpts, guessing
from maxdata.config import DataConfig
from maxdata.data.blocks import UNTRAINED, Block, Fault
from maxdata.data.chunks import Chunk
from maxdata.data.extraction import NOT_IN_PLACE, Chat
from maxdata.data.formats import IdsInPlace
from maxdata.data.packing import plan_rows, tally_with_cuts
from maxdata.data.recipe import Recipe, repaired
from maxdata.data.tokenizers import Tokenizer
from maxdata.data.tokenizers.descriptions import vocabulary_of
from maxdata.errors import ConfigError, DataError

_TRIED_EXCERPTS = 8


@dataclasses.dataclass
class Counts:
    """`tally` and `lengths` are scaled to the whole source. The rest is of what was read."""

    tally: Counter[str] = dataclasses.field(default_factory=Counter)
    lengths: Counter[int] = dataclasses.field(default_factory=Counter)
    seen: Counter[str] = dataclasses.field(default_factory=Counter)
    # For each document, a hash of its record and one of its ids. Either stands in where the other is unknown.
    fingerprints: list[np.ndarray] = dataclasses.field(default_factory=list)
    highest_id: int = 0

    def add(self, other: "Counts", weight: float = 1) -> None:
        self.tally.update({name: count * weight for name, count in other.tally.items()})  # type: ignore[misc]
        self.lengths.update({length: count * weight for length, count in other.lengths.items()})  # type: ignore[misc]
        self.seen.update(other.seen)
        self.fingerprints += other.fingerprints
        self.highest_id = max(self.highest_id, other.highest_id)

    def all_fingerprints(self) -> np.ndarray:
        return np.concatenate([np.empty((0, 2), np.uint64), *self.fingerprints])


@dataclasses.dataclass(frozen=True)
class Marks:
    """The tokens that are looked for."""

    bos_id: int | None = None
    bos_text: str | None = None
    unknown_id: int | None = None

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Marks":
        with contextlib.suppress(ConfigError):  # Training on text needs no description.
            description = tokenizer.describe()
            added = {token["content"]: token["id"] for token in description.get("added_tokens") or ()}
            ids, model = vocabulary_of(description) | added, description["model"]
            bos_text = next((text for text, id in ids.items() if id == tokenizer.bos_id), None)
            return cls(tokenizer.bos_id, bos_text, model.get("unk_id", ids.get(model.get("unk_token"))))
        return cls(tokenizer.bos_id)


def count_chunk(
    chunk: Chunk, recipe: Recipe, config: DataConfig, marks: Marks, share: float
) -> tuple[Counts, list[Fault]]:
    """`share` of the text is tokenized."""
    is_guessed = share < 1 and recipe.tokenizer is not None
    block = _build(chunk, guessing(recipe, share) if is_guessed else recipe)
    lengths = block.document_tokens
    plan = plan_rows(lengths, np.arange(len(lengths)), config, block.first_targets)
    kept = np.bincount(plan.pieces[:, 0], plan.pieces[:, 2], len(lengths)).astype(int)
    tally = tally_with_cuts(block, config)
    tally.update(rows=plan.rows, pairs=int(kept.sum()), trained=int(kept.sum()))
    tally.update(cut_documents=int(np.count_nonzero(kept < lengths - 1)))
    counts = Counts(tally, Counter(lengths.tolist()))

    contents = {(file, record): content for file, record, content in chunk.items}
    texts, fingerprints = [], []
    for document, (file, record) in enumerate(block.places().tolist()):
        content, of_record, of_ids = contents[file, record], None, None
        if isinstance(content, str):
            texts.append(repaired(content, Counter()))
            tally["doubled_bos"] += bool(recipe.before and marks.bos_text and content.startswith(marks.bos_text))
        if isinstance(content, str | Chat):
            of_record = _hash((content if isinstance(content, str) else content.text).encode(errors="surrogatepass"))
        if not (is_guessed and isinstance(content, str)):
            marked = block.read(document, 0, lengths.item(document) - 1).astype(np.int32)
            ids = marked & ~UNTRAINED
            of_ids = None if is_guessed else _hash(ids.tobytes())
            if not isinstance(content, str):
                tally["trained"] -= int(np.count_nonzero(marked[1 : kept.item(document) + 1] < 0))
                tally["doubled_bos"] += ids.item(0) == ids.item(1) == marks.bos_id
                counts.highest_id = max(counts.highest_id, int(ids.max()))
        fingerprints.append((of_record or of_ids) + (of_ids or of_record))  # type: ignore[operator]
    counts.fingerprints.append(np.frombuffer(b"".join(fingerprints), np.uint64).reshape(-1, 2))
    if recipe.tokenizer:
        chats = (content.text for content in contents.values() if isinstance(content, Chat))
        tally.update(_try_tokenizer(recipe.tokenizer, [*texts, *map(_what_is_said, chats)], marks))
    counts.seen.update(tally)
    return counts, block.faults


def _build(chunk: Chunk, recipe: Recipe) -> Block:
    """Ids are copied into the block, so that they are not fetched from the corpus a second time."""
    items = [
        (file, record, IdsInPlace(content.ids, NOT_IN_PLACE) if isinstance(content, IdsInPlace) else content)
        for file, record, content in chunk.items
    ]
    content = recipe.build(dataclasses.replace(chunk, items=items), is_remote=False)
    try:
        with tempfile.NamedTemporaryFile(prefix="maxdata-check-") as file:
            file.write(content)
            file.flush()
            return Block(Path(file.name), Path(file.name))
    except OSError as error:
        raise DataError(
            f"Cannot write a temporary file: {error.strerror}. Point TMPDIR at a folder with room."
        ) from None


def _what_is_said(chat: str) -> str:
    messages = json.loads(chat)[0]
    return repaired("\n".join(str(message.get("content") or "") for message in messages), Counter())


def _try_tokenizer(tokenizer: Tokenizer, texts: list[str], marks: Marks) -> dict[str, float]:
    """The bytes of the texts, and the tokens that excerpts say they come to."""
    sizes = np.array([len(text.encode()) for text in texts], int)
    sample = excerpts(texts, sizes, _TRIED_EXCERPTS)
    found: dict[str, float] = {"text_bytes": int(sizes.sum()), "text_tokens": 0, "unknown_tokens": 0}
    for text, ids in zip(sample, tokenizer.encode(sample) if sample else [], strict=True):
        weight = found["text_bytes"] / len(sample) / len(text.encode())
        found["text_tokens"] += weight * len(ids)
        found["unknown_tokens"] += weight * int(np.count_nonzero(ids == marks.unknown_id))
    return found


def _hash(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]
