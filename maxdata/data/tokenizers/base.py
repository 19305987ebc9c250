"""What the block builder needs from a tokenizer."""

import abc
import hashlib

import numpy as np


class Tokenizer(abc.ABC):
    """Safe to use from several threads, and pickled as its file's contents."""

    vocab_size: int
    bos_id: int | None
    eos_id: int | None

    def __init__(self, *contents: bytes) -> None:
        self._contents = contents
        self.digest = hashlib.sha256(contents[0]).hexdigest()

    def __reduce__(self) -> tuple[type, tuple[bytes, ...]]:
        return type(self), self._contents

    @abc.abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Ids without BOS or EOS. Text that looks like a special token is ordinary text."""


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes, for runs that need no download."""

    vocab_size, bos_id, eos_id = 258, 256, 257

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]
