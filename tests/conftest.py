import logging
import os

import hypothesis
import pytest

os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8")
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Tiny models take longer to compile than to run.
for name in [name for name in os.environ if name.startswith(("M_", "SLURM_", "OMPI_", "JOBSET_", "JAX_COORDINATOR"))]:
    del os.environ[name]

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A command that ran in this process has taken the logger over.
    monkeypatch.setattr(logging.getLogger("maxdata"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("maxdata"), "propagate", True)


@pytest.fixture(scope="session", autouse=True)
def _shared_compilation_cache(tmp_path_factory):
    """Jobs that compile the same step do so once."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jax_cache"
    os.environ.update(JAX_COMPILATION_CACHE_DIR=str(folder), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.2")
