"""What the block builder and the commands need from a tokenizer."""

import abc
import hashlib
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from maxdata.data.tokenizers import descriptions
from maxdata.data.tokenizers.descriptions import Description
from maxdata.data.tokenizers.settings import Settings
from maxdata.data.tokenizers.token_bytes import Spellings, spellings_of

if TYPE_CHECKING:
    from maxdata.data.tokenizers.pipeline import Pipeline

T = TypeVar("T")


class Tokenizer(abc.ABC):
    """Safe to use from several threads, and pickled as its files' contents."""

    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    special_tokens_in_text = False

    def __init__(self, content: bytes, files: Mapping[str, bytes] | None = None) -> None:
        """`files` are those that lie beside the model, by name."""
        self._content, self.settings = content, Settings(files or {})
        self.digest = hashlib.sha256(content).hexdigest()
        self._made: dict[str, Any] = {}
        self._making = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: getattr(self, name) for name in ("digest", "vocab_size", "special_tokens_in_text")}
        return type(self), (self._content, self.settings.files), state

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Ids without BOS or EOS. Text that looks like a special token is ordinary, unless `special_tokens_in_text`."""
        return self.pipeline.encode(texts) if self.special_tokens_in_text else self._encode_ordinary(texts)

    def encode_prompt(self, text: str) -> np.ndarray:
        """As Transformers: special tokens are recognised, and those are added that the files ask for."""
        return self.pipeline.encode_prompt(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelt out, and unknown ids are left out."""
        return self.pipeline.decode(ids)

    def spellings(self) -> Spellings:
        return self.once("spellings", lambda: spellings_of(self.describe()))

    @property
    def pipeline(self) -> "Pipeline":
        from maxdata.data.tokenizers.pipeline import Pipeline

        return self.once("pipeline", lambda: Pipeline(self))

    def once(self, name: str, make: Callable[[], T]) -> T:
        """Costly parts are made on first use: a run on a warm cache never needs them."""
        with self._making:
            if name not in self._made:
                self._made[name] = make()
            return self._made[name]

    @abc.abstractmethod
    def describe(self) -> Description:
        """The model as a tokenizer.json. Raises ConfigError."""

    @abc.abstractmethod
    def _encode_ordinary(self, texts: list[str]) -> list[np.ndarray]: ...


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, for runs that need no download."""

    vocab_size, bos_id, eos_id = 258, 256, 257

    def describe(self) -> Description:
        vocabulary = {letter: byte for byte, letter in descriptions.BYTE_LETTERS.items()}
        added = [descriptions.added_token("<s>", 256), descriptions.added_token("</s>", 257)]
        return descriptions.byte_level(vocabulary, []) | {"added_tokens": added}

    def _encode_ordinary(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]
