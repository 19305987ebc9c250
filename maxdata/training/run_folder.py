"""What a run keeps on disk. docs/storage.md describes the formats."""

import dataclasses
from typing import Any

from maxdata.config import Config, ModelConfig, to_yaml
from maxdata.data.corpus import Corpus
from maxdata.data.manifest import hold_to_manifest, write_manifest
from maxdata.errors import ConfigError
from maxdata.log import logger
from maxdata.storage import Location, copy_tree, publish, read_document, remove_tree, write_document, writing
from maxdata.training.checkpoint_paths import newest_in
from maxdata.training.history import Phase

HISTORY_VERSION = 1
CHECKPOINT_VERSION = 1

_SHAPE_KEYS = {
    "vocab_size",
    "base_emb_dim",
    "base_num_query_heads",
    "base_num_kv_heads",
    "head_dim",
    "base_mlp_dim",
    "base_num_decoder_layers",
    "mlp_activations",
    "logits_via_embedding",
}
_ARITHMETIC_KEYS = ("rope_max_timescale", "normalization_layer_epsilon", "normalize_embedding_logits")


@dataclasses.dataclass(frozen=True)
class Progress:
    """All that a checkpoint holds besides arrays."""

    steps_done: int
    data_position: dict[str, Any]
    data_digest: str  # Of the manifest; "synthetic" if there is none.
    history: list[Phase]
    schedule_steps: int
    model: dict[str, Any]
    eval_loss: float | None = None  # Of the latest evaluation.

    def to_document(self) -> dict[str, Any]:
        return {"version": CHECKPOINT_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def read(cls, checkpoint: Location, model: ModelConfig) -> "Progress":
        """Raises ConfigError if the checkpoint's weights do not fit the model."""
        document = read_document(checkpoint / "progress" / "metadata", CHECKPOINT_VERSION)
        saved, wanted = document["model"], model.model_dump(mode="json")
        changes = [
            f"{key} was {saved[key]} and is now {wanted[key]}"
            for key in sorted(_SHAPE_KEYS)
            if saved[key] != wanted[key]
        ]
        if changes:
            raise ConfigError(
                f"The checkpoint {checkpoint} is of another model: {'; '.join(changes)}.\n"
                "Undo the change, or train from scratch under a new run_name."
            )
        for key in _ARITHMETIC_KEYS:
            if saved[key] != wanted[key]:
                logger.warning(f"The weights in {checkpoint} were trained with {key}={saved[key]}, not {wanted[key]}.")
        return cls(history=[Phase(**phase) for phase in document.pop("history")], **document)


class RunFolder:
    def __init__(self, path: Location) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.tensorboard = path / "tensorboard"
        self.manifest = path / "data" / "manifest.json"
        self._ledgers = path / "data" / "ledger"
        self._history = path / "history.json"

    def newest_checkpoint(self) -> Location | None:
        return newest_in(self.checkpoints)

    def adopt(self, corpus: Corpus) -> Corpus:
        """The corpus as this run first saw it, with the run's own ledgers."""
        return self.with_ledgers(hold_to_manifest(corpus, self.manifest))

    def with_ledgers(self, corpus: Corpus) -> Corpus:
        return dataclasses.replace(corpus, ledger_directory=self._ledgers)

    def start_afresh(self, corpus: Corpus | None, parent: "RunFolder | None") -> None:
        """Drops what an attempt without a checkpoint left. A branch takes over its parent's ledgers."""
        with writing(self.path):
            for file in (self._history, self.manifest, self.metrics):
                file.unlink(missing_ok=True)
            for folder in (self._ledgers, self.tensorboard):
                remove_tree(folder)
            if parent:
                copy_tree(parent._ledgers, self._ledgers)
        if corpus:
            write_manifest(corpus, self.manifest)

    def record_launch(self, config: Config, history: list[Phase]) -> None:
        publish(self.path / "config.yml", to_yaml(config).encode())
        write_document(self._history, HISTORY_VERSION, {"phases": list(map(dataclasses.asdict, history))})

    def read_history(self) -> list[Phase]:
        if not self._history.exists():
            return []
        return [Phase(**phase) for phase in read_document(self._history, HISTORY_VERSION)["phases"]]
