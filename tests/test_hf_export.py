"""The weights here never went through the import, so a mistake in both directions cannot cancel out."""

from pathlib import Path

import jax
import numpy as np
import pytest

from helpers import TINY_MODEL, last_wins, maxdata
from maxdata import ConfigError, create_mesh, load_config
from maxdata.config.families import transformers_config
from maxdata.model import hf_export
from maxdata.model.decoder import Parameters, abstract_parameters
from maxdata.model.lora import merged
from pretrained import assert_same_logits, make_model, our_logits

IDS = np.random.default_rng(0).integers(258, size=1000).tolist()
GPT = ["decoder_block=gpt3", "trainable_position_size=1024", "mlp_activations=[gelu]", "base_num_kv_heads=4"]


def random_model(*overrides):
    config = load_config("base.yml", *last_wins([*TINY_MODEL, "vocab_size=258", "load_parameters_path=x", *overrides]))
    random = np.random.default_rng(1)

    def draw(path, weight):
        return (random.normal(0, 0.3, weight.shape) + ("scale" in str(path))).astype("f4")

    return config.model, jax.tree.map_with_path(draw, abstract_parameters(config.model, create_mesh(config)))


def write(model, weights, folder):
    Path(folder).mkdir()
    hf_export.write_model(model, weights, Path(folder), "float32")
    hf_export.write_json(Path(folder, "config.json"), transformers_config(model))


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("llama", ["logits_via_embedding=true", "normalization_layer_epsilon=0.1"]),
        ("llama", ["rope_type=llama3.1", "rope_original_length=512", "rope_max_timescale=5000", "head_dim=16"]),
        ("llama", ["attention_bias=true", "attention_out_bias=true", "mlp_bias=true", "rope_linear_scaling_factor=4"]),
        ("mistral", ["sliding_window_size=7", "mlp_activations=[gelu,linear]"]),
        ("mistral", ["base_num_query_heads=6"]),
        ("qwen2", ["attention_bias=true", "sliding_window_size=7"]),
        ("qwen3", ["use_qk_norm=true", "head_dim=8", "logits_via_embedding=true", "normalize_embedding_logits=false"]),
        ("gpt2", [*GPT, "logits_via_embedding=true"]),
        ("gpt2", [*GPT, "mlp_activations=[relu]"]),
    ],
)
def test_j4_exported_logits_match_in_transformers_at_late_positions(reference, monkeypatch, kind, overrides):
    monkeypatch.setattr(hf_export, "SHARD_BYTES", 20_000)
    model, parameters = random_model(*overrides)
    write(model, parameters.weights, "out")
    assert transformers_config(model)["model_type"] == kind
    assert len(list(Path("out").glob("*.safetensors"))) > 1
    assert reference("models.is_tied", "out") == model.logits_via_embedding
    assert_same_logits(reference, "out", our_logits(model, parameters, IDS), IDS)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        (["mlp_activations=[relu]"], "mlp_activations"),
        (["trainable_position_size=64"], "trainable_position_size=64"),
        ([*GPT, "base_num_kv_heads=2"], "base_num_kv_heads=2"),
    ],
)
def test_a_model_that_transformers_cannot_be_is_refused_by_name(overrides, named):
    with pytest.raises(ConfigError, match=named):
        transformers_config(random_model(*overrides)[0])


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        ["lora_target_modules=q_proj,up_proj", "lora_alpha=3"],
        GPT,
        [*GPT, "lora_target_modules=[c_attn,mlp.c_proj]"],
    ],
)
def test_an_adapter_gives_the_same_logits_here_merged_and_in_peft(reference, overrides):
    model, parameters = random_model("lora_rank=2", *overrides)
    ours = our_logits(model, parameters, IDS[:40])
    assert np.abs(ours - our_logits(model, Parameters(parameters.weights, {}), IDS[:40])).max() > 0.1
    write(model, parameters.weights, "base")
    write(model, merged(model, *jax.device_put(parameters)), "merged")
    hf_export.write_adapter(model, parameters, "", Path(), "float32")
    assert_same_logits(reference, "merged", ours, IDS[:40])
    assert_same_logits(reference, "base", ours, IDS[:40], adapter=".")


def test_export_replaces_a_model_only_if_asked_and_never_its_own_base(reference, capsys):
    make_model(reference, "llama2")
    make_model(reference, "qwen3", "out", shard_size="20KB")
    Path("out/README.md").write_text("mine")
    Path("out/model_best.safetensors").write_text("mine too")
    for arguments, message in (
        (["--to=out"], "add --overwrite"),
        (["--to=model", "--overwrite"], "that the run builds on"),
        (["--to=out/README.md"], "is a file"),
        (["--to=new", "--adapter"], "trained with lora_rank"),
        (["--to=new", "run_name=misspelt"], "no checkpoint in"),
    ):
        maxdata("export", "load_hf_model=model", *arguments, status=2)
        assert message in capsys.readouterr().err
    maxdata("export", "load_hf_model=model", "--to=out", "--overwrite", "--dtype=bfloat16")
    assert sorted(path.name for path in Path("out").glob("model*")) == ["model.safetensors", "model_best.safetensors"]
    assert Path("out/README.md").read_text() == "mine"
    assert Path("out/model.safetensors").stat().st_mode == Path("out/README.md").stat().st_mode
    exact, rounded = (np.load(reference("models.logits", name, IDS[:40])) for name in ("model", "out"))
    assert 1e-4 < np.abs(exact - rounded).mean() < 0.05
