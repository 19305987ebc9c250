"""What a launch takes over from a checkpoint. `maxdata check` plans by the same rules, without a cluster."""

import dataclasses

from maxdata.config import Config, ModelConfig
from maxdata.config.schema import DEFAULT_STEPS
from maxdata.data.cookbook import Cookbook
from maxdata.data.corpus import Corpus, open_corpus
from maxdata.data.history import History
from maxdata.data.manifest import Manifest
from maxdata.errors import ConfigError, DataError
from maxdata.run.checkpoints.paths import find_checkpoint
from maxdata.run.folder import RunFolder
from maxdata.run.progress import Progress, read_fitting, saved_model
from maxdata.storage import Location


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint of a launch's whole state, or that of its weights alone, or neither."""

    state: Location | None
    weights: Location | None

    @classmethod
    def find(cls, config: Config, resumed: Location | None) -> "Origin":
        """`resumed` is the run's own checkpoint, which beats those that the config names."""
        if resumed and not config.checkpoint.enable_checkpointing:
            raise ConfigError(
                f"{config.run.directory} holds checkpoints, and with enable_checkpointing=false its records would be "
                "overwritten.\nChoose another run_name, or switch checkpointing on to resume."
            )
        state = resumed or _given_checkpoint(config, "load_full_state_path")
        return cls(state, None if state else _given_checkpoint(config, "load_parameters_path"))

    @property
    def folder(self) -> RunFolder | None:
        """The run that is resumed, or branched from."""
        return RunFolder(self.state.parent.parent) if self.state else None

    def revisions(self) -> dict[str, str]:
        return self.folder.read_revisions() if self.folder else {}

    def open_data(self, config: Config, revisions: dict[str, str], cache_scope: str = "") -> tuple[Config, Corpus]:
        """The config gains what the run fixed at its first launch. `cache_scope` serves if it has none yet."""
        manifest = self.folder.read_manifest() if self.folder else None
        config = manifest.fill_in(config) if manifest else config
        config = config.with_data(cache_scope=config.data.cache_scope or cache_scope)
        recorded = manifest.files() if manifest else []
        return config, open_corpus(config.data, "train", config.run.base_output_directory, revisions, None, recorded)

    def read(self, config: Config, corpus: Corpus | None) -> tuple[Config, Progress | None]:
        """The config with its vocab_size, and the state's progress. Raises if the checkpoint does not fit the model."""
        cookbook = corpus.cookbook if corpus else Cookbook(config.data)
        config, least = config.with_vocab_size(cookbook.vocab_size()), cookbook.least_vocab_size()
        if self.state:
            config = config.with_model(new_token_ids=saved_model(Progress.read(self.state)).new_token_ids)
            return config, read_fitting(self.state, config.model, True, least)
        if self.weights:
            _check_new_tokens(self.weights, cookbook)
        stored = saved_model(read_fitting(self.weights, config.model, False, least)) if self.weights else None
        return with_new_token_ids(config, cookbook, stored), None

    def hold(self, corpus: Corpus | None, saved: Progress | None) -> tuple[Corpus | None, Manifest | None, list[int]]:
        """The corpus as the checkpoint knew it and then the new sources, its manifest, and the sources that moved."""
        if not saved or not self.folder:
            return corpus, Manifest.of(corpus) if corpus else None, []
        known, manifest, moved = None, None, []
        if corpus and saved.data_position:
            known = (self.folder.read_manifest() or Manifest.of(corpus)).first(len(saved.data_position["source_rows"]))
            corpus, manifest = known.hold(corpus, self.folder.manifest)
            moved = [at for at, was in enumerate(known.sources) if was.get("root") != manifest.sources[at].get("root")]
        if saved.data_digest != (known.digest() if known else None if corpus else "synthetic"):
            raise DataError(
                f"The checkpoint {self.state} was trained on other data, or with other data settings.\n"
                "To keep only its weights, use a new run_name and load_parameters_path."
            )
        return corpus, manifest, moved


def with_new_token_ids(config: Config, cookbook: Cookbook, stored: ModelConfig | None = None) -> Config:
    """LoRA must train the rows of the tokens that its frozen weights do not know. `stored` is a checkpoint's model."""
    if not config.model.lora_rank or not (known := cookbook.known_ids()):
        return config
    first = min(known, (stored and stored.vocab_size) or known)
    size = cookbook.tokenizer.vocab_size
    return config.with_model(new_token_ids=(first, size) if first < size else None)


def plan_history(config: Config, corpus: Corpus | None, saved: Progress | None, devices: int) -> History:
    """The past as it was saved, and the rest as the config has it."""
    history, step, row = (saved.history, saved.steps_done, saved.rows_done) if saved else (History(), 0, 0)
    history = history.with_batches(step, row, config.batch, config.data, devices)
    if not corpus:
        return history
    source_rows = saved.data_position.get("source_rows", []) if saved else []
    history = dataclasses.replace(history, stages=history.stages or list(corpus.stages))
    return history.with_weights(source_rows, corpus.weights(), config.data)


def default_steps(config: Config) -> int:
    """For a run with neither `steps` nor `num_epoch`."""
    return max(config.optimizer.learning_rate_schedule_steps, 0) or DEFAULT_STEPS


def check_branch(steps: int, saved: Progress) -> None:
    if steps <= saved.steps_done:
        raise ConfigError(
            f"steps={steps} leaves a branch at step {saved.steps_done} nothing to do. "
            "It counts from the parent's start."
        )


def _check_new_tokens(checkpoint: Location, cookbook: Cookbook) -> None:
    """Their order gives them their ids."""
    manifest = RunFolder(checkpoint.parent.parent).read_manifest()
    for learnt in (source["settings"].get("new_tokens") for source in manifest.sources) if manifest else ():
        if learnt and cookbook.known_ids():
            tokenizer = cookbook.tokenizer
            given = [*tokenizer.new_tokens] or [name for name in learnt if name in tokenizer.pipeline.new_tokens]
            if given[: len(learnt)] != learnt:
                raise ConfigError(f"The weights in {checkpoint} have learnt {learnt}. Start new_tokens with those.")


def _given_checkpoint(config: Config, key: str) -> Location | None:
    given = getattr(config.checkpoint, key)
    return find_checkpoint(key, given) if given else None
