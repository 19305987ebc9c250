"""Turns a chunk's records into the bytes of its block."""

import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maxdata.data.blocks import UNTRAINED, Document, Fault, encode_block
from maxdata.data.chat.template import ChatError, ChatTemplate
from maxdata.data.chunks import Chunk
from maxdata.data.extraction import NOT_IN_PLACE, Chat, Extractor
from maxdata.data.formats import BadRecord, DamagedFile, Format, IdsInPlace, ReadOptions
from maxdata.data.splits import name_files
from maxdata.data.tokenizers import Tokenizer
from maxdata.errors import DataError

# In a tally, these are followed by a kind of bad record, and by a file's name.
BAD_PREFIX, DAMAGED_PREFIX = "bad:", "damaged:"
_OTHER_SIDE = object()


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Everything but the files that decides a block's tokens."""

    extractor: Extractor
    formats: Mapping[str, Format]
    options: ReadOptions
    tokenizer: Tokenizer | None  # None if the records hold ids.
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    separator_id: int | None = None
    held_out_fraction: float = 0.0  # Evaluation takes that share, and training the rest.
    transform_name: str = ""
    code_digest: str = ""  # Of the user's formats and transform. Only the cache knows it: comments may change.
    template: ChatTemplate | None = None  # With use_sft.
    trains_answers_only: bool = False

    def identity(self) -> dict[str, Any]:
        """Runs store this. Settings that came after the first release appear only when they are used."""
        has_text_files = any(format.kind == "text" or format.is_archive for format in self.formats.values())
        is_delimited = any(format.kind in ("csv", "tsv") or format.is_archive for format in self.formats.values())
        later = {
            "text_split": has_text_files and self.options.text_split != "file" and self.options.text_split,
            "text_delimiter": has_text_files and self.options.text_delimiter,
            "tsv_quoting": is_delimited and self.options.tsv_quoting is not None and [self.options.tsv_quoting],
            "document_separator_id": self.separator_id is not None and [self.separator_id],
            "token_dtype": self.extractor.token_dtype != "int64" and self.extractor.token_dtype,
            "held_out_fraction": self.held_out_fraction,
            "record_transform": self.transform_name,
            "special_tokens_in_text": self.tokenizer and self.tokenizer.special_tokens_in_text,
            "use_sft": bool(self.template),
            "sft_train_on_completion_only": self.trains_answers_only,
            "chat_template": self.template and self.template.digest,
        }
        return {
            "data_columns": list(self.extractor.columns),
            "tokenizer": self.tokenizer.digest if self.tokenizer else None,
            "bos": list(self.before),
            "eos": list(self.after),
            "vocab_size": self.extractor.vocab_size,
        } | {key: value for key, value in later.items() if value}

    def build(self, chunk: Chunk, is_remote: bool) -> bytes:
        tally: Counter[str] = Counter()
        faults: list[Fault] = []
        kept = list(self._sort_out(chunk, tally, faults))
        if self.tokenizer:
            before, after = np.array(self.before, np.int32), np.array(self.after, np.int32)
            texts = [item for item in kept if isinstance(item[2], str)]
            bodies = _encode(self.tokenizer, [text for _, _, text in texts], chunk) if texts else []
            documents = [
                Document(np.concatenate([before, body, after], dtype=np.int32), file, record, NOT_IN_PLACE)
                for (file, record, text), body in zip(texts, bodies, strict=True)
                if text and len(body)
            ]
            if len(texts) < len(kept):
                chats = [item for item in kept if not isinstance(item[2], str)]
                documents += [Document(ids, file, record, NOT_IN_PLACE) for file, record, ids in chats]
                documents.sort(key=lambda document: (document.file, document.record))
                tally["examples"] = len(chats)
        else:
            documents = [Document(content.ids, file, record, content.offset) for file, record, content in kept]
        documents = [document for document in documents if len(document.tokens) > 1]
        tokens = sum(len(document.tokens) for document in documents)
        tally.update(documents=len(documents), tokens=tokens, empty_records=len(kept) - len(documents))
        return encode_block(documents, tally, faults, chunk.is_last, is_remote)

    def _sort_out(self, chunk: Chunk, tally: Counter[str], faults: list[Fault]) -> Iterator[tuple[int, int, Any]]:
        """Yields the documents of this side. Counts the rest, and notes the first bad record and all damage."""
        for file, record, content in chunk.items:
            if isinstance(content, Chat):
                content = self._ids_of_chat(repaired(content.text, tally), chunk)
            if content is None:
                tally["dropped_records"] += 1
            elif content is _OTHER_SIDE:
                tally["other_side"] += 1
            elif isinstance(content, np.ndarray):
                yield file, record, content
            elif isinstance(content, BadRecord):
                faults += [] if tally["bad_records"] else [Fault(file, record, content.reason)]
                tally.update(["bad_records", BAD_PREFIX + content.kind])
            elif isinstance(content, DamagedFile):
                faults.append(Fault(file, record, content.reason, is_damage=True))
                tally[DAMAGED_PREFIX + chunk.split[file][0].name] += 1
            else:
                for document in [repaired(content, tally)] if isinstance(content, str) else self._separate(content):
                    if self._is_on_this_side(document):
                        yield file, record, document
                    else:
                        tally["other_side"] += 1

    def _ids_of_chat(self, text: str, chunk: Chunk) -> Any:
        """Or a BadRecord, or _OTHER_SIDE."""
        try:
            return self._encode_chat(*json.loads(text)) if self._is_on_this_side(text) else _OTHER_SIDE
        except ChatError as error:
            return BadRecord(str(error), "refused_by_template")
        except RecursionError:
            return BadRecord("its fields nest too deeply for a chat template", "wrong_type")
        except Exception as error:
            raise _cannot_tokenize(chunk, error) from None

    def _encode_chat(self, messages: list[dict[str, Any]], tools: list[Any], answers: int) -> np.ndarray:
        """Its ids, with the mark on those that are not trained."""
        assert self.template
        ids, is_answer = self.template.encode(messages, tools or None)
        is_trained = is_answer.copy() if self.trains_answers_only else np.ones(len(ids), bool)
        if self.trains_answers_only and answers < sum(message["role"] == "assistant" for message in messages):
            starts = np.flatnonzero(np.diff(is_answer.astype(np.int8), prepend=0) > 0)
            if len(starts) <= answers:
                raise ChatError("the chat template does not set its completion apart from the answers in its prompt")
            is_trained[: starts[-answers]] = False
        is_trained[:1] = False
        if not is_trained.any():
            raise ChatError("the chat template leaves nothing of its answers")
        return np.where(is_trained, ids, ids | UNTRAINED)

    def _separate(self, record: IdsInPlace) -> list[IdsInPlace]:
        if self.separator_id is None:
            return [record]
        starts = [0, *(np.flatnonzero(record.ids[:-1] == self.separator_id) + 1).tolist()]
        step = 0 if record.offset == NOT_IN_PLACE else record.ids.itemsize
        runs = np.split(record.ids, starts[1:])
        return [IdsInPlace(ids, record.offset + step * start) for start, ids in zip(starts, runs, strict=True)]

    def _is_on_this_side(self, document: str | IdsInPlace) -> bool:
        return not self.held_out_fraction or self._is_held_out(document) == (self.extractor.role == "eval")

    def _is_held_out(self, document: str | IdsInPlace) -> bool:
        """By content, so that copies of a document fall on one side. This is part of the stored row order."""
        content = document.encode() if isinstance(document, str) else document.ids.astype("<i4").tobytes()
        return int.from_bytes(hashlib.sha256(content).digest()[:8], "little") < self.held_out_fraction * 2**64


def repaired(text: str, tally: Counter[str]) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        tally["repaired_records"] += 1
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _encode(tokenizer: Tokenizer, texts: list[str], chunk: Chunk) -> list[np.ndarray]:
    try:
        return tokenizer.encode(texts)
    except Exception as error:  # `tokenizers` raises nothing narrower.
        raise _cannot_tokenize(chunk, error) from None


def _cannot_tokenize(chunk: Chunk, error: Exception) -> DataError:
    return DataError(f"Cannot tokenize {name_files(chunk.split)}: {error}\nCheck tokenizer_path.")
