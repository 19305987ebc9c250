"""SentencePiece models. Plain BPE ones, such as Llama 2's, run through `tokenizers` 1.0, which is faster."""

import functools
import threading
from typing import Any

import numpy as np
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from maxdata.data.tokenizers.base import Tokenizer
from maxdata.data.tokenizers.huggingface import HAS_FAST_INTERFACE, Encoder
from maxdata.data.tokenizers.long_texts import ANYWHERE, encode_in_pieces
from maxdata.processes import usable_cores

_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece
_SAMPLE_TEXTS, _SAMPLE_CHARACTERS = 8, 1024


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, model: bytes) -> None:
        super().__init__(model)
        self._reference = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.vocab_size = self._reference.vocab_size()
        self.bos_id, self.eos_id = (
            token if token >= 0 else None for token in (self._reference.bos_id(), self._reference.eos_id())
        )
        trainer = sentencepiece_model_pb2.ModelProto.FromString(model).trainer_spec
        # Unigram adds up scores over the whole text in float32, so a cut would change ids far from it.
        self._places = ANYWHERE if trainer.model_type == trainer.BPE else None
        self._conversion = threading.Lock()
        self._converted = False
        self._fast: Encoder | None = None

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        fast = self.fast_encoder()
        # Each call decides for itself, so that a block's ids do not depend on what was encoded before.
        sample = [text[:_SAMPLE_CHARACTERS] for text in texts[:: len(texts) // _SAMPLE_TEXTS + 1]]
        if fast and all(map(np.array_equal, fast(sample), self._encode_by_reference(sample, threads=1))):
            return encode_in_pieces(fast, texts, self._places)
        reference = functools.partial(self._encode_by_reference, threads=min(usable_cores(), 8))
        return encode_in_pieces(reference, texts, self._places)

    def fast_encoder(self) -> Encoder | None:
        """Made on first use: a run on a warm cache never needs it."""
        with self._conversion:
            if not self._converted and HAS_FAST_INTERFACE:
                description = _as_tokenizer_json(sentencepiece_model_pb2.ModelProto.FromString(self._contents[0]))
                self._fast = Encoder(description) if description else None
            self._converted = True
            return self._fast

    def _encode_by_reference(self, texts: list[str], threads: int) -> list[np.ndarray]:
        return list(self._reference.encode(texts, return_type="numpy", num_threads=threads))


def _as_tokenizer_json(model: Any) -> dict[str, Any] | None:
    """The same model for `tokenizers`, or None if it has a setting that the copy would not reproduce."""
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    ids = {piece.piece: index for index, piece in enumerate(model.pieces)}
    scores = {piece.piece: piece.score for piece in model.pieces if piece.type == _Piece.NORMAL}
    if (
        trainer.model_type != trainer.BPE
        or not trainer.byte_fallback
        or trainer.treat_whitespace_as_suffix
        or normalizer.precompiled_charsmap
        or normalizer.remove_extra_whitespaces
        or not normalizer.escape_whitespaces
        or any(piece.type in (_Piece.USER_DEFINED, _Piece.UNUSED) for piece in model.pieces)
        or any(len(piece) == 1 for piece in ids.keys() - scores.keys())
        # SentencePiece can merge characters that are not pieces themselves; `tokenizers` cannot.
        or not set("".join(scores)) <= scores.keys()
    ):
        return None
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    steps = [{"type": "Prepend", "prepend": "▁"}] if normalizer.add_dummy_prefix else []
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "Sequence",
            "normalizers": [*steps, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}],
        },
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True},
    }
