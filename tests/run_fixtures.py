"""Commands that run in the test's own process, on one device. That spares the start of Python and JAX."""

import contextlib
import io

import pytest

from helpers import last_wins, maxdata, sentences, write_jsonl

FIRST_LAUNCH = [
    *("base_emb_dim=8", "base_num_query_heads=1", "base_num_kv_heads=1", "head_dim=4", "base_mlp_dim=8"),
    *("base_num_decoder_layers=1", "max_target_length=16", "global_batch_size=2", "num_vocab_tiling=1"),
    *("dtype=float32", "remat_policy=none", "attention=dot_product", "enable_tensorboard=false"),
    "grain_train_files=a.jsonl",
]


class Commands:
    """Each gives all that the command printed."""

    def __call__(self, *arguments, status=0):
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            try:
                return maxdata(*arguments, status=status) + errors.getvalue()
            except AssertionError as error:
                raise AssertionError(f"{arguments}: {errors.getvalue()}") from error

    def on_run(self, command, *arguments, status=0):
        """With no keys but those given, and those that name out/run."""
        arguments = last_wins(["base_output_directory=out", "run_name=run", *arguments])
        return self(command, "base.yml", *arguments, status=status)

    def resume(self, *overrides, status=0):
        return self.on_run("train", *overrides, status=status)

    def start(self, *overrides, status=0):
        return self.resume(*FIRST_LAUNCH, *overrides, status=status)


@pytest.fixture
def here(monkeypatch, _own_working_directory):
    import jax

    from maxdata import signals
    from maxdata.distributed import mesh

    monkeypatch.setattr(signals, "hold", lambda: None)  # Ctrl-C stays pytest's.
    monkeypatch.setattr(mesh, "find_devices", lambda config: jax.devices()[:1])
    write_jsonl("a.jsonl", sentences(100))
    return Commands()
