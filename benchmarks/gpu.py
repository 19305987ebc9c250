"""Checks the fused attention kernel against the reference on this machine's GPUs, then times training with both.

    python benchmarks/gpu.py [key=value ...]

It needs no network: the model is a Llama of 1.1B parameters from scratch, on packed classes of Python's standard
library. It exits non-zero if the kernel is wrong or cannot run.
"""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = (
    "base_emb_dim=2048 base_num_query_heads=16 base_num_kv_heads=8 head_dim=128 base_mlp_dim=8192 "
    "base_num_decoder_layers=16 vocab_size=32000 max_target_length=2048 per_device_batch_size=8 learning_rate=3e-4"
)
RUN = "steps=25 enable_checkpointing=false enable_tensorboard=false hardware=gpu"
WARM_UP_STEPS = 5


def check(settings: list[str]) -> None:
    """In a process of its own, which gives the GPU's memory back."""
    import jax

    from maxdata import create_mesh, load_config
    from maxdata.model import kernels
    from maxdata.training.kernel_choice import TOLERANCE, kernel_error

    config = load_config("base.yml", *settings)
    device, errors = create_mesh(config).local_devices[0], []
    kernel = kernels.CUDNN if device.platform == "gpu" else kernels.SPLASH
    print(f"{kernel} on {device.device_kind}, JAX {jax.__version__}")
    for head_dim, kv_heads, window in itertools.product((64, 128), (2, 4), (0, 100)):
        shape = {"head_dim": head_dim, "base_num_query_heads": 4, "base_num_kv_heads": kv_heads}
        model = config.with_model(**shape, sliding_window_size=window).model
        errors.append(kernel_error(kernel, model, config.max_target_length, device))
        print(f"  head_dim={head_dim} kv_heads={kv_heads} window={window}: relative error {errors[-1]:.4f}")
    sys.exit(0 if all(error < TOLERANCE for error in errors) else "The kernel does not match the reference.")


def train(settings: list[str]) -> dict[str, float] | None:
    """Medians over the steps after the warm-up."""
    with tempfile.TemporaryDirectory() as output:
        place = [f"base_output_directory={output}", "run_name=run"]
        command = [sys.executable, "-m", "maxdata", "train", "base.yml", *settings, *place]
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            print(f"  failed: {process.stderr[-600:]}")
            return None
        steps = list(map(json.loads, Path(output, "run/metrics.jsonl").read_text().splitlines()))[WARM_UP_STEPS:]
    return {name: statistics.median(step[name] for step in steps) for name in steps[0] if name.startswith("perf/")}


def main(overrides: list[str]) -> None:
    data = ["text_delimiter=\\nclass "]  # Pieces of some thousand bytes, so that rows hold several.
    settings = list(
        {item.partition("=")[0]: item for item in [*MODEL.split(), *RUN.split(), *data, *overrides]}.values()
    )
    if status := subprocess.run([sys.executable, __file__, "--check", *settings]).returncode:
        sys.exit(status)
    rates = {}
    for attention in ("flash", "dot_product"):
        print(f"attention={attention}", flush=True)
        if medians := train([*settings, f"attention={attention}"]):
            rates[attention] = medians["perf/per_device_tokens_per_sec"]
            waiting = medians["perf/data_wait_seconds"] / medians["perf/step_time_seconds"]
            mfu = f"{medians['perf/mfu']:.1%}" if "perf/mfu" in medians else "unknown"
            print(f"  {rates[attention]:,.0f} tokens/s per device, MFU {mfu}, {waiting:.1%} waiting for data")
    if "flash" not in rates:
        sys.exit("Training with the fused kernel failed.")
    if "dot_product" in rates:
        print(f"The fused kernel trains {rates['flash'] / rates['dot_product']:.2f} times as fast.")


if __name__ == "__main__":
    check(sys.argv[2:]) if sys.argv[1:2] == ["--check"] else main(sys.argv[1:])
