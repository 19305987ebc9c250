"""`tokenizers` on all cores, with nothing of maxdata."""

import glob
import json
import time
from pathlib import Path

import probe


def encode(arguments: list[str]) -> None:
    """From texts in memory to arrays of ids."""
    settings = probe.as_dict(arguments)
    files = sorted(glob.glob(settings["grain_train_files"]))
    texts = [json.loads(line)["text"] for file in files for line in Path(file).read_bytes().splitlines()]
    ids = probe.plain_encoder(settings["tokenizer_path"])
    size, started = int(settings["batch_size"]), time.perf_counter()
    tokens = sum(sum(map(len, ids(texts[start : start + size]))) for start in range(0, len(texts), size))
    probe.report(tokens=tokens, rate=tokens / (time.perf_counter() - started))


if __name__ == "__main__":
    probe.main(encode=encode)
