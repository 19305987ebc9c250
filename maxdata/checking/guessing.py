"""A recipe that tokenizes a little of a chunk, and gives the other documents stand-ins of the likely length.

Reading is many times faster than tokenizing, so a sample can count far more documents than it could encode.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from maxdata.data.chat_template import ChatTemplate
from maxdata.data.recipe import Recipe
from maxdata.data.tokenizers import Tokenizer

_EXCERPT_CHARACTERS = 2048
_CHAT_OVERHEAD_BYTES = 1000  # Rendering a chat costs about as much as tokenizing these.
_CHAT_SIZES_PER_DOUBLING = 8


def guessing(recipe: Recipe, share: float) -> Recipe:
    """For one chunk. It does about `share` of the work."""
    return dataclasses.replace(
        recipe,
        tokenizer=recipe.tokenizer and cast(Tokenizer, _GuessingTokenizer(recipe.tokenizer, share)),
        template=recipe.template and cast(ChatTemplate, _GuessingTemplate(recipe.template, share)),
    )


def excerpts(texts: Sequence[str], sizes: np.ndarray, count: int) -> list[str]:
    """From evenly spaced places, so that each byte has the same chance. A short text is taken whole."""
    ends = np.cumsum(sizes)
    places = (np.arange(count) + 0.5) * sizes.sum() / count if sizes.any() else np.empty(0)
    found = []
    for place, number in zip(places.tolist(), np.searchsorted(ends, places, "right").tolist(), strict=True):
        text = texts[number]
        start = int((1 - (ends[number] - place) / sizes[number]) * max(len(text) - _EXCERPT_CHARACTERS, 0))
        found.append(text[start : start + _EXCERPT_CHARACTERS])
    return found


class _GuessingTokenizer:
    def __init__(self, tokenizer: Tokenizer, share: float) -> None:
        self._tokenizer, self._share = tokenizer, share

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        sizes = np.array([len(text.encode()) for text in texts])
        typical = np.average(np.minimum(sizes, _EXCERPT_CHARACTERS), weights=sizes) if sizes.any() else 1
        sample = excerpts(texts, sizes, int(self._share * sizes.sum() / typical) + 4)
        if (len(sample) >= len(texts) and sizes.max() <= _EXCERPT_CHARACTERS) or not sample:
            return self._tokenizer.encode(texts)
        rates = [
            len(ids) / len(text.encode()) for text, ids in zip(sample, self._tokenizer.encode(sample), strict=True)
        ]
        lengths = np.maximum(np.rint(sizes * np.mean(rates)), sizes > 0).astype(int)
        zeros = np.zeros(lengths.max(), np.int32)
        return [zeros[:length] for length in lengths.tolist()]


class _GuessingTemplate:
    """A chat gets the ids of an earlier one of about its size, with as many answers, stretched to fit."""

    def __init__(self, template: ChatTemplate, share: float) -> None:
        self._template, self._share = template, share
        self._latest: dict[tuple[int, int], tuple[int, np.ndarray, np.ndarray]] = {}
        self._uses: Counter[tuple[int, int]] = Counter()

    def encode(self, messages: list[dict[str, Any]], tools: list[Any] | None = None) -> tuple[np.ndarray, np.ndarray]:
        size = len(repr((messages, tools)).encode())
        answers = sum(message["role"] == "assistant" for message in messages)
        kind = int(math.log2(size) * _CHAT_SIZES_PER_DOUBLING), answers
        if self._uses[kind] % math.ceil((1 + _CHAT_OVERHEAD_BYTES / size) / self._share) == 0:
            self._latest[kind] = size, *self._template.encode(messages, tools)
        self._uses[kind] += 1
        known_size, ids, is_answer = self._latest[kind]
        places = np.linspace(0, len(ids) - 1, round(len(ids) * size / known_size)).round().astype(int)
        places[:2] = np.arange(len(ids))[:2]  # Stretching must not double a BOS.
        return ids[places], is_answer[places]
