"""Splash attention runs in Pallas's interpreter. cuDNN cannot run here, so its documented contract stands in."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn_library

from helpers import TINY_MODEL, last_wins
from maxdata import ConfigError, create_mesh, load_config
from maxdata.data.gather import gather
from maxdata.distributed.layout import BatchLayout
from maxdata.model import cpu_attention, kernels
from maxdata.training.kernel_choice import kernel_error, with_kernel
from maxdata.training.step import Programs

RANDOM = np.random.default_rng(0)
ROWS = [[RANDOM.integers(64, size=size) for size in sizes] for sizes in ([140, 30, 80], [257], [3, 4, 200], [100])]


def configure(*overrides):
    defaults = [*TINY_MODEL, "vocab_size=64", "max_target_length=256", "global_batch_size=4", "head_dim=16"]
    return load_config("base.yml", *last_wins([*defaults, "warmup_steps_fraction=0", *overrides]))


def prepared(*overrides):
    config = configure(*overrides)
    layout = BatchLayout.from_config(config.batch, create_mesh(config))
    programs = Programs(config.model, config.optimizer, layout.mesh)
    return (
        programs,
        programs.train_step(layout, 10),
        gather(ROWS[: layout.rows], layout.loaded_rows, config.max_target_length),
    )


def gradients(*overrides):
    programs, step, batch = prepared(*overrides)
    state, metrics = step(programs.create_state(), batch)
    return jax.device_get([metrics["learning/loss"], state.mu])


@pytest.mark.parametrize("window", [0, 50])
def test_l1_splash_and_context_parallelism_give_the_loss_and_gradients_of_the_reference(window):
    shape = [f"sliding_window_size={window}", "base_num_decoder_layers=1"]
    expected = gradients(*shape, "attention=dot_product")
    meshes = ["ici_context_parallelism=2", "ici_tensor_parallelism=2"] if window else ["ici_context_parallelism=4"]
    for attention in ("flash", "dot_product"):
        actual = gradients(*shape, f"attention={attention}", *meshes)
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=3e-7), actual, expected)


@pytest.mark.parametrize(
    ("length", "heads", "key_heads", "window"), [(1, 2, 2, 0), (515, 4, 1, 0), (800, 6, 2, 40), (1030, 2, 2, 300)]
)
def test_l1_attention_in_blocks_gives_the_output_and_gradients_of_the_reference(length, heads, key_heads, window):
    generator = np.random.default_rng(length)
    *inputs, slope = (
        generator.normal(size=(3, length, count, 8)).astype("f4") for count in (heads, key_heads, key_heads, heads)
    )
    segments = 1 + np.cumsum(generator.random((3, length)) < np.array([[0], [0.004], [0.3]]), axis=1)
    segments[1, -length // 7 :] = 0

    def results(kernel):
        output, pull_back = jax.vjp(lambda *qkv: kernel(*qkv, jnp.asarray(segments), window), *inputs)
        return output, *pull_back(slope)

    actual, expected = jax.jit(lambda: (results(cpu_attention.in_blocks), results(kernels.reference)))()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), actual, expected)


def test_context_parallelism_divides_the_memory_of_a_long_row():
    def memory(*overrides):
        programs, step, batch = prepared("max_target_length=2048", "base_num_query_heads=8", *overrides)
        return step.lower(programs.abstract_state, batch).compile().memory_analysis().temp_size_in_bytes

    assert memory("ici_context_parallelism=4", "global_batch_size=2") < 0.35 * memory("global_batch_size=2")


def simulated_cudnn(query, key, value, *, scale, mask_type, mask=None, sliding_window_length=None, **places):
    """Finds each piece as cuDNN does: in the flat arrays, from the offsets that JAX itself hands over."""
    assert mask_type == (cudnn_library.MaskType.PADDING_CAUSAL if places else cudnn_library.MaskType.CAUSAL)
    if not places:
        return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=True, scale=scale)
    fixed = cudnn_library._fix_seqlen_offsets(**places, query=query, key=key)
    sizes, tokens = fixed[0].ravel(), jnp.arange(query.shape[0] * query.shape[1])[:, None]
    at_query, at_key = (
        tokens - offsets.ravel()[: sizes.size] // (array.shape[2] * array.shape[3])
        for offsets, array in zip(fixed[2:], (query, key), strict=True)
    )
    distance = at_query[:, None] - at_key
    is_seen = (
        (at_query < sizes)[:, None] & (at_key >= 0) & (distance >= 0) & (distance < (sliding_window_length or 1e9))
    )
    flat = (array.reshape(1, -1, *array.shape[2:]) for array in (query, key, value))
    return jax.nn.dot_product_attention(*flat, mask=is_seen.any(-1)[None, None], scale=scale).reshape(query.shape)


@pytest.fixture(params=["Hopper", "Ampere"])
def gpu(request, monkeypatch):
    monkeypatch.setattr(cudnn_library, "check_cudnn_version", lambda: 91200)
    monkeypatch.setattr(cudnn_library, "check_compute_capability", lambda _: request.param == "Hopper")
    return request.param


@pytest.mark.parametrize("window", [0, 50])
def test_l1_what_cudnn_is_given_describes_the_pieces(gpu, monkeypatch, window):
    monkeypatch.setattr(cudnn_library, "dot_product_attention", simulated_cudnn)
    assert kernel_error(kernels.CUDNN, configure(f"sliding_window_size={window}").model, 96, jax.devices()[0]) < 1e-5


def test_the_step_lowers_for_cuda_without_a_score_matrix(gpu):
    overrides = ["dtype=bfloat16", "sliding_window_size=50", "ici_context_parallelism=2", "ici_tensor_parallelism=2"]
    programs, step, batch = prepared("attention=cudnn_flash_jax", *overrides)
    text = step.trace(programs.abstract_state, batch).lower(lowering_platforms=("cuda",)).as_text()
    assert "x256x256xf32" not in text
    assert ("x33xi32" in text) == (gpu == "Hopper")
    assert "CustomSPMDPartitioning" in text or "__cudnn$fmha" in text


@pytest.mark.parametrize("gpu", ["Hopper"], indirect=True)
def test_with_a_limit_on_pieces_cudnn_needs_no_mask(gpu, monkeypatch):
    monkeypatch.setattr("maxdata.training.kernel_choice._problem", lambda *_: None)
    for limit, has_mask in ((-1, True), (31, False)):
        config = configure("attention=cudnn_flash_jax", "dtype=bfloat16", f"max_segments_per_seq={limit}")
        layout = BatchLayout.from_config(config.batch, create_mesh(config))
        programs = Programs(with_kernel(config, layout.mesh), config.optimizer, layout.mesh)
        step = programs.train_step(layout, 10).trace(programs.abstract_state, gather(ROWS, layout.loaded_rows, 256))
        assert ("x256x256x" in step.lower(lowering_platforms=("cuda",)).as_text()) == has_mask


def test_the_check_at_the_start_passes_a_right_kernel_and_catches_a_wrong_one(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "maxdata")
    named = configure("attention=flash", "dtype=bfloat16", "max_target_length=128")
    mesh = create_mesh(named)
    assert with_kernel(named, mesh).attention == "flash"
    assert "matches the reference" in caplog.text
    assert with_kernel(configure(), mesh).attention == "dot_product"
    with pytest.raises(ConfigError, match="max_target_length=200 is not a multiple of 128"):
        with_kernel(configure("attention=flash", "max_target_length=200"), mesh)

    monkeypatch.setattr("maxdata.training.kernel_choice._FUSED", {"cpu": kernels.SPLASH})
    for wrong in (
        lambda q, k, v, segments, window: kernels.reference(q, k, v, segments > 0, window),
        lambda q, k, v, segments, window: kernels.reference(q, jax.lax.stop_gradient(k), v, segments, window),
        lambda q, k, v, segments, window: kernels.reference(q, k, v, segments, window) * jnp.nan,
    ):
        monkeypatch.setitem(kernels.KERNELS, kernels.SPLASH, wrong)
        caplog.clear()
        assert with_kernel(configure(), mesh).attention == "dot_product"
        assert "differs from the reference" in caplog.text
    with pytest.raises(ConfigError, match="differs from the reference"):
        with_kernel(named, mesh)
