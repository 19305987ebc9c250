"""Levanter's side: builds its cache, then reads an epoch from it. Only its data library runs, so no tracker starts."""

import glob
import os
import sys
import time
from typing import Any

import probe


def epoch(arguments: list[str]) -> None:
    settings = probe.as_dict(arguments)
    # Without a local prefix and a local tokenizer folder, it looks for cloud services.
    os.environ.update(MARIN_PREFIX=settings["base_output_directory"], WANDB_MODE="disabled", HF_HUB_OFFLINE="1")
    assert os.path.isdir(settings["tokenizer_path"])
    import haliax
    import jax
    import numpy as np
    from levanter.data.loader import DataLoader
    from levanter.data.text.datasets import DatasetComponent, LmDataConfig, UrlDatasetSourceConfig
    from levanter.store.cache import CacheOptions

    source = UrlDatasetSourceConfig(train_urls=sorted(glob.glob(settings["grain_train_files"])))
    config = LmDataConfig(
        tokenizer=settings["tokenizer_path"],
        cache_dir=f"{settings['base_output_directory']}/cache",
        cache_options=CacheOptions(batch_size=int(settings["cache_batch_size"])),
        components={"text": DatasetComponent(source=source)},
        enforce_eos=False,  # It would add a space before it, and so change the ids.
    )
    assert config.the_tokenizer.bos_token_id is not None  # Loads it before the clock starts.
    started = time.perf_counter()
    config.build_caches("train")
    probe.report(build_seconds=time.perf_counter() - started)

    def create() -> DataLoader:
        # Its trainer wraps these rows in a mixture and in named arrays, which would only slow it.
        rows = config.train_sets(haliax.Axis("position", probe.LENGTH), key=jax.random.PRNGKey(0))["text"]
        return DataLoader(
            rows,
            probe.ROWS,
            mesh=jax.sharding.Mesh(jax.devices(), ("data",)),
            axis_resources={"batch": "data"},
            max_buffered_batches=128,
            fetch_batch_size=int(settings["fetch_batch_size"]),
        )

    def fields(batch: Any) -> tuple[Any, Any, Any]:
        tokens = np.asarray(batch.tokens)
        return tokens[:, :-1], tokens[:, 1:], np.asarray(batch.loss_weight)[:, :-1]

    probe.read_epoch(create, fields)
    probe.report_versions("marin-levanter", "jax", "tokenizers")
    sys.stdout.flush()
    os._exit(0)  # Its loader's threads can abort a normal exit.


if __name__ == "__main__":
    probe.main(epoch=epoch)
