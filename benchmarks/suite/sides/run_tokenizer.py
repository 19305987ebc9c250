"""`tokenizers` alone, on all cores: from texts in memory to arrays of ids, by its fastest interface."""

import glob
import json
import time
from pathlib import Path

import numpy as np
import probe
import tokenizers


def encode(arguments: list[str]) -> None:
    settings = probe.as_dict(arguments)
    files = sorted(glob.glob(settings["grain_train_files"]))
    texts = [json.loads(line)["text"] for file in files for line in Path(file).read_bytes().splitlines()]
    tokenizer = tokenizers.Tokenizer.from_file(f"{settings['tokenizer_path']}/tokenizer.json")
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else None

    def ids(batch: list[str]) -> list[np.ndarray]:
        if compiled is None:
            return [np.array(one.ids) for one in tokenizer.encode_batch_fast(batch, add_special_tokens=False)]
        return [np.from_dlpack(one.ids_dlpack) for one in compiled.encode_batch(batch, add_special_tokens=False)]

    size, started = int(settings["batch_size"]), time.perf_counter()
    tokens = sum(sum(map(len, ids(texts[start : start + size]))) for start in range(0, len(texts), size))
    probe.report(tokens=tokens, rate=tokens / (time.perf_counter() - started))


if __name__ == "__main__":
    probe.main(encode=encode)
