"""The rows about loaders: one epoch from a cold cache and from a warm one, and memory."""

import dataclasses
import functools
import sys

import numpy as np
from processes import Figures
from sides.probe import LENGTH, ROWS
from workspace import SAMPLE_SHARDS, SHARDS, Workspace

from maxdata.processes import usable_cores

GROWTH = 10
BORDER_SHARE = 0.005  # Peers treat the ends of documents and rows in their own ways.
LAST_BATCHES = usable_cores() * ROWS * LENGTH  # Each of their workers may drop one.


@dataclasses.dataclass(frozen=True)
class Loader:
    side: str
    files: str
    tokenizer: str
    settings: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()  # The fastest on a sample is added to `settings`.

    @property
    def name(self) -> str:
        return f"{self.side}-{self.files}-{self.tokenizer}"


_GRAIN = tuple(
    f"grain_worker_count={workers} grain_num_threads={threads} grain_per_worker_buffer_size={buffer}"
    for workers, threads, buffer in [(0, 1, 1), (usable_cores(), 1, 8), (usable_cores(), 4, 8)]
)
_UNCUT = ("grain_packing_type=concat_then_split", "use_truncation=false")  # Its other packers lose or refuse tokens.
_LEVANTER = ("cache_batch_size=128 fetch_batch_size=32", "cache_batch_size=1024 fetch_batch_size=4")

OURS_LLAMA2 = Loader("maxdata", "text", "llama2")
OURS_GPT2 = Loader("maxdata", "jsonl", "gpt2", ("add_eos=false",))
MAXTEXT_TEXT = Loader("maxtext", "text", "llama2", _UNCUT, _GRAIN)
MAXTEXT_IDS = Loader("maxtext", "ids", "llama2", (*_UNCUT, "tokenize_train_data=false"), _GRAIN)
LEVANTER = Loader("levanter", "jsonl", "gpt2", (), _LEVANTER)


def _settings(work: Workspace, loader: Loader, files: str, output: object) -> list[str]:
    shared = [f"max_target_length={LENGTH}", f"per_device_batch_size={ROWS}", "num_epoch=1", "dataset_type=grain"]
    shared += [f"grain_train_files={files}", f"tokenizer_path={getattr(work, loader.tokenizer)}"]
    return [*shared, "run_name=bench", f"base_output_directory={output}", *loader.settings]


def _sample(work: Workspace, loader: Loader, shards: int, candidates: tuple[str, ...]) -> list[Figures]:
    """Runs each candidate, and exits unless it trains on the (input, target) pairs that the tokenizer itself gives."""
    documents = [ids for index, ids in enumerate(work.ids(loader.tokenizer)) if index % SHARDS < shards]
    expected = np.concatenate([ids[:-1].astype(np.int64) << 32 | ids[1:] for ids in documents])
    slack = 0 if loader.side == "maxdata" else BORDER_SHARE * len(expected)
    trials = []
    for candidate in map(str.split, candidates):  # Not in turns, since a loader keeps its own clock.
        with work.scratch() as scratch:
            settings = _settings(work, loader, work.files(loader.files, shards), scratch) + candidate
            (trial,) = work.run(work.job(loader.side, "epoch", settings, PAIRS=f"{scratch}/pairs.npy"))
            missing, foreign = compare(expected, np.load(scratch / "pairs.npy"))
        if foreign > slack or missing > (slack and slack + LAST_BATCHES):
            sys.exit(f"Not the same work: {loader.name} lacks {missing:,} pairs of ids and adds {foreign:,}.")
        trials.append(trial | {"settings": candidate, "missing": missing, "foreign": foreign})
    return trials


def compare(expected: np.ndarray, found: np.ndarray) -> tuple[int, int]:
    """How many values are missing and how many are foreign, counting repeats."""
    (ours, our_counts), (theirs, their_counts) = (np.unique(side, return_counts=True) for side in (expected, found))
    _, here, there = np.intersect1d(ours, theirs, assume_unique=True, return_indices=True)
    common = int(np.minimum(our_counts[here], their_counts[there]).sum())
    return len(expected) - common, len(found) - common


@functools.cache
def _checked_settings(work: Workspace, loader: Loader) -> list[str]:
    if loader.side == "maxdata":
        _sample(work, loader, SHARDS, ("",))
        return []
    search = functools.partial(_sample, work, loader, SAMPLE_SHARDS, loader.candidates)
    trials = work.remembered(loader.name, [loader.settings, loader.candidates, work.inputs.name], search)
    if loader == LEVANTER:  # One setting is for the build and one for the loader, whose first fetch can be large.
        build, read = min(trials, key=lambda one: one["build_seconds"]), max(trials, key=lambda one: one["rate"])
        return [build["settings"][0], read["settings"][1]]
    return max(trials, key=lambda trial: trial["rate_after_start"])["settings"]


def _require_all_tokens(work: Workspace, loader: Loader, figures: Figures, copies: int = 1) -> Figures:
    expected = copies * sum(len(ids) - 1 for ids in work.ids(loader.tokenizer))
    slack = BORDER_SHARE * expected + LAST_BATCHES if loader.candidates else 0
    if abs(figures["tokens"] - expected) > slack:
        sys.exit(f"Not the same work: a run beside {loader.name} gave {figures['tokens']:,} of {expected:,} tokens.")
    return figures


class Loading:
    """One repeat. The two rows on Levanter share its run, which builds its cache and then reads it."""

    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._peer_epochs = functools.cache(self._read)

    def _read(self, loader: Loader) -> list[Figures]:
        """maxdata reads twice, and so finds its cache cold and then warm."""
        work, tuned = self._work, _checked_settings(self._work, loader)
        with work.scratch() as scratch:
            job = work.job(loader.side, "epoch", _settings(work, loader, work.files(loader.files), scratch) + tuned)
            return [_require_all_tokens(work, loader, *work.run(job)) for _ in range(1 + (loader.side == "maxdata"))]

    def cold(self, loader: Loader) -> float:
        return self._read(loader)[0]["rate"]

    def warm(self, loader: Loader) -> float:
        return self._read(loader)[1]["rate"]

    def after_start(self, loader: Loader) -> float:
        return self._peer_epochs(loader)[0]["rate_after_start"]

    def levanter_build(self) -> float:
        (figures,) = self._peer_epochs(LEVANTER)
        return figures["tokens"] / figures["build_seconds"]

    def tokenizer(self) -> float:
        settings = _settings(self._work, OURS_GPT2, self._work.files("jsonl"), "")
        jobs = [self._work.job("tokenizer", "encode", [*settings, f"batch_size={size}"]) for size in (256, 4096)]
        return max(_require_all_tokens(self._work, OURS_GPT2, *self._work.run(job))["rate"] for job in jobs)

    def peak_memory(self, copies: int) -> float:
        work = self._work
        with work.scratch() as scratch:
            job = work.job("maxdata", "memory", _settings(work, OURS_GPT2, work.copies(copies), scratch))
            return _require_all_tokens(work, OURS_GPT2, *work.run(job), copies)["peak_bytes"]
