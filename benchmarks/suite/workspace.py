"""The work folder: the peers' environments, the inputs, and what is remembered between runs."""

import contextlib
import functools
import glob
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
from array_record.python.array_record_module import ArrayRecordWriter
from huggingface_hub import hf_hub_download
from processes import Figures, Job, run_in_turns
from sides.probe import plain_encoder

from maxdata.data.formats.tf_example import example_class

PEERS = {
    "maxtext": ["maxtext[tpu]==0.2.5", "--resolution=lowest"],
    "levanter": ["marin-levanter==0.2.227.dev40316220070"],
}
UV = shutil.which("uv") or Path(sys.executable).with_name("uv")
GPT2_BOS = 50256
SHARDS = 8
SAMPLE_SHARDS = 2  # What the search for a peer's settings reads.


def say(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def save_json(path: Path, value: Any) -> None:
    path.with_suffix(".new").write_text(json.dumps(value, indent=1))
    path.with_suffix(".new").replace(path)


def load_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


class Workspace:
    def __init__(self, folder: Path, corpus: Path | None, libtpu: Path, gpu_compiler: Path, peer_python: str) -> None:
        self.folder, self.libtpu, self._peer_python = folder.resolve(), libtpu.resolve(), peer_python
        self.gpu_compiler = gpu_compiler.resolve()
        self.has_tpu_compiler = (self.libtpu / "libtpu").is_dir()
        self.corpus = corpus or self.folder / "debian.jsonl"
        self.versions: dict[str, dict[str, str]] = {}  # Of the sides that have run.
        self.folder.mkdir(parents=True, exist_ok=True)
        if not corpus and not self.corpus.exists():
            say("Building the corpus from Debian's packages")
            partial = self.corpus.with_suffix(".new")
            subprocess.run([sys.executable, Path(__file__).parents[1] / "debian_corpus.py", partial], check=True)
            partial.replace(self.corpus)
        content = self.corpus.read_bytes()
        self.texts = [text for line in content.splitlines() if line.strip() and (text := json.loads(line)["text"])]
        self.inputs = self.folder / f"corpus-{hashlib.sha256(content).hexdigest()[:8]}"
        self.inputs.mkdir(exist_ok=True)

    def job(self, side: str, task: str, settings: list[str], **environment: str) -> Job:
        return Job(self.python(side), side, task, settings, environment)

    def run(self, *jobs: Job) -> list[Figures]:
        """Leaves each command and its figures in runs.jsonl."""
        results = run_in_turns(list(jobs))
        with (self.folder / "runs.jsonl").open("a") as log:
            for job, figures in zip(jobs, results, strict=True):
                self.versions.setdefault(job.side, {}).update(figures.get("versions", {}))
                print(json.dumps({"command": shlex.join(job.argv), **figures}), file=log)
        return results

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self.folder) as folder:
            yield Path(folder)

    def remembered(self, name: str, question: Any, find: Callable[[], Any]) -> Any:
        """For what depends only on a peer. It is found anew when the question or the peers' versions change."""
        path, question = self.folder / f"search-{name}.json", json.loads(json.dumps([question, PEERS]))
        if load_json(path).get("question") != question:
            say(f"Searching the peer's settings for {name}, once")
            save_json(path, {"question": question, "answer": find()})
        return load_json(path)["answer"]

    def python(self, side: str) -> Path:
        if side not in PEERS:
            return Path(sys.executable)
        python, stamp = self.folder / side / "bin" / "python", self.folder / side / "installed.json"
        wanted = {"requirement": PEERS[side], "with_libtpu": self.has_tpu_compiler}
        if load_json(stamp) != wanted:
            say(f"Installing {PEERS[side][0]}")
            create = [UV, "venv", "--quiet", "--clear", "--python", self._peer_python, self.folder / side]
            if subprocess.run(create).returncode:
                sys.exit("The peers need Python 3.12. Name one with --peer-python.")
            install = [UV, "pip", "install", "--quiet", "--compile-bytecode", "--python", python]
            left_out = self.folder / side / "left-out.txt"
            left_out.write_text("" if self.has_tpu_compiler else "libtpu\n")  # Only the TPU rows need it.
            subprocess.run([*install, "--excludes", left_out, *PEERS[side]], check=True)
            save_json(stamp, wanted)
        return python

    @functools.cached_property
    def maxtext_gpu_compiler(self) -> Path:
        """At the version of its JAX."""
        python = self.python("maxtext")
        version = next(python.parents[1].glob("lib/*/*/jaxlib-*.dist-info")).stem.removeprefix("jaxlib-")
        folder, packages = (
            self.folder / "maxtext-gpu-compiler",
            [f"jax-cuda12-plugin=={version}", "nvidia-cuda-nvcc-cu12"],
        )
        subprocess.run([UV, "pip", "install", "--quiet", "--python", python, "--target", folder, *packages], check=True)
        return folder

    @functools.cached_property
    def llama2(self) -> Path:
        return next(self.python("maxtext").parents[1].glob("lib/*/*/maxtext/**/tokenizer.llama2"))

    @functools.cached_property
    def gpt2(self) -> Path:
        def write(folder: Path) -> None:
            shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), folder)
            save_json(folder / "tokenizer_config.json", dict.fromkeys(["bos_token", "eos_token"], "<|endoftext|>"))

        return self._made("gpt2", write)

    def files(self, kind: str, shards: int = SHARDS) -> str:
        """A glob of the corpus as `jsonl`, or in the ArrayRecord that MaxText needs as `text` or as Llama 2's `ids`."""

        def write(folder: Path) -> None:
            for shard in range(SHARDS):
                if kind == "jsonl":
                    lines = (json.dumps({"text": text}) + "\n" for text in self.texts[shard::SHARDS])
                    (folder / f"{shard}.jsonl").write_text("".join(lines))
                else:
                    values = self.texts if kind == "text" else self.ids("llama2")
                    _write_records(folder / f"{shard}.array_record", values[shard::SHARDS])

        return f"{glob.escape(str(self._made(kind, write)))}/[0-{shards - 1}].*"

    def copies(self, count: int) -> str:
        """Links, each of which the loader takes for a file of its own."""

        def write(folder: Path) -> None:
            for index, file in enumerate(sorted(glob.glob(self.files("jsonl"))) * count):
                os.link(file, folder / f"{index}.jsonl")

        return str(self._made(f"copies-{count}", write))

    def ids(self, tokenizer: str) -> list[np.ndarray]:
        """Each document's ids from the tokenizer's own library: Llama 2's with BOS and EOS, GPT-2's with BOS."""

        def write(folder: Path) -> None:
            if tokenizer == "llama2":
                model = sentencepiece.SentencePieceProcessor(model_file=str(self.llama2))
                documents = model.encode(self.texts, add_bos=True, add_eos=True, return_type="numpy")
            else:
                documents = [np.append(GPT2_BOS, ids).astype(np.int32) for ids in plain_encoder(self.gpt2)(self.texts)]
            np.save(folder / "ids.npy", np.concatenate(documents))
            np.save(folder / "ends.npy", np.cumsum([len(ids) for ids in documents]))

        folder = self._made(f"reference-{tokenizer}", write)
        return np.split(np.load(folder / "ids.npy"), np.load(folder / "ends.npy")[:-1])

    def _made(self, name: str, write: Callable[[Path], None]) -> Path:
        folder, partial = self.inputs / name, self.inputs / f"{name}.new"
        if not folder.exists():
            say(f"Preparing {folder}")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            write(partial)
            partial.rename(folder)
        return folder


def _write_records(path: Path, values: list[str] | list[np.ndarray]) -> None:
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for value in values:
        example = example_class()()
        feature = example.features.entries.add(name="text").feature
        if isinstance(value, str):
            feature.bytes.value.append(value.encode())
        else:
            feature.integers.value.extend(value.tolist())
        writer.write(example.SerializeToString())
    writer.close()
