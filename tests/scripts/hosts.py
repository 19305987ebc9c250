"""Run by test_library.py on each host: hosts.py SCENARIO key=value ... Writes its result to host<N>.json."""

import json
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

import maxdata
from maxdata.distributed import cluster


def own_rows(config, mesh):
    rows = {}
    iterator = maxdata.create_data_iterator(config, mesh)
    for batch in iterator:
        for field, array in batch.items():
            rows.setdefault(field, []).extend(row for shard in array.addressable_shards for row in shard.data.tolist())
    iterator.close()
    return rows


def own_batches(config, mesh):
    host = jax.process_index()
    uneven = maxdata.MultiHostDataLoadIterator([np.full(2, host)] * (2 + 3 * host), mesh)
    if host == 0:
        placeholders = next(maxdata.BadSyntheticDataIterator.get_bad_synthetic_data(config))
        mixed = maxdata.MultiHostDataLoadIterator([{field: np.full((2, 3), 7, "i4") for field in placeholders}], mesh)
    else:
        mixed = maxdata.BadSyntheticDataIterator(config, mesh)
    return {
        "uneven": [process_allgather(batch, tiled=True).tolist() for batch in uneven],
        "mixed": process_allgather(next(mixed)["inputs"], tiled=True)[:, 0].tolist(),
    }


def lone_fault(config, mesh):
    with cluster.failing_together():
        process_allgather(np.ones(1))
        if jax.process_index() == 1:
            raise maxdata.DataError("this disk is gone")
        process_allgather(np.ones(1))


if __name__ == "__main__":
    config = maxdata.load_config("base.yml", *sys.argv[2:])
    result = globals()[sys.argv[1]](config, maxdata.create_mesh(config))
    Path(f"host{jax.process_index()}.json").write_text(json.dumps(result))
