"""A Llama-family decoder. In einsums: b rows, l length, d width, h heads, k head width, m MLP width."""

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from maxdata.config import ModelConfig
from maxdata.model.attention import attend, rotate
from maxdata.model.sharding import by_rows

Weights = dict[str, Any]  # Nested by module; the form in which weights are trained and stored.

_ACTIVATIONS: dict[str, Any] = {"silu": jax.nn.silu, "gelu": jax.nn.gelu, "relu": jax.nn.relu, "linear": lambda x: x}

# What each remat policy keeps for the backward pass, besides a layer's input.
_KEPT = {
    "full": (),
    "save_out_proj": ("attention_out",),
    "save_qkv_proj": ("qkv",),
    "save_dot_except_mlp": ("qkv", "attention_out"),
    "save_dot_except_mlpwi": ("qkv", "attention_out", "mlp_out"),
    "minimal": ("qkv", "attention_out", "mlp_out", "mlp_in"),
    "minimal_with_context": ("qkv", "attention_out", "mlp_out", "mlp_in", "context"),
}


def _normal(key: jax.Array, shape: tuple[int, ...], deviation: float, config: ModelConfig) -> nnx.Param[jax.Array]:
    return nnx.Param((deviation * jax.random.normal(key, shape)).astype(config.weight_dtype))


class RMSNorm(nnx.Module):
    def __init__(self, config: ModelConfig) -> None:
        self.epsilon = config.normalization_layer_epsilon
        self.scale = nnx.Param(jnp.ones(config.base_emb_dim, config.weight_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        exact = x.astype(jnp.float32)
        exact *= jax.lax.rsqrt(jnp.mean(exact**2, axis=-1, keepdims=True) + self.epsilon)
        return (exact * self.scale[...]).astype(x.dtype)


class Layer(nnx.Module):
    def __init__(self, config: ModelConfig, key: jax.Array) -> None:
        self.config = config
        width, mlp_width, head_dim = config.base_emb_dim, config.base_mlp_dim, config.head_dim
        heads, kv_heads = config.base_num_query_heads, config.base_num_kv_heads
        keys = jax.random.split(key, 6)
        self.attention_norm = RMSNorm(config)
        self.query = _normal(keys[0], (width, heads, head_dim), width**-0.5, config)
        self.key = _normal(keys[1], (width, kv_heads, head_dim), width**-0.5, config)
        self.value = _normal(keys[2], (width, kv_heads, head_dim), width**-0.5, config)
        self.attention_out = _normal(keys[3], (heads, head_dim, width), (heads * head_dim) ** -0.5, config)
        self.mlp_norm = RMSNorm(config)
        self.mlp_in = _normal(keys[4], (len(config.mlp_activations), width, mlp_width), width**-0.5, config)
        self.mlp_out = _normal(keys[5], (mlp_width, width), mlp_width**-0.5, config)

    def __call__(self, x: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        x = x + self._attention(self.attention_norm(x), positions, segments)
        return x + self._mlp(self.mlp_norm(x))

    def _attention(self, x: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        query, key, value = (
            _project("bld,dhk->blhk", x, weight[...], "qkv", tensor_dimension=2)
            for weight in (self.query, self.key, self.value)
        )
        query, key = (rotate(heads, positions, self.config.rope_max_timescale) for heads in (query, key))
        context = checkpoint_name(attend(query, key, value, segments), "context")
        return _project("blhk,hkd->bld", context, self.attention_out[...], "attention_out")

    def _mlp(self, x: jax.Array) -> jax.Array:
        branches = (
            _ACTIVATIONS[name](_project("bld,dm->blm", x, weight, "mlp_in", tensor_dimension=2))
            for name, weight in zip(self.config.mlp_activations, self.mlp_in[...], strict=True)
        )
        return _project("blm,md->bld", functools.reduce(operator.mul, branches), self.mlp_out[...], "mlp_out")


def _project(einsum: str, x: jax.Array, weight: jax.Array, name: str, tensor_dimension: int | None = None) -> jax.Array:
    return checkpoint_name(by_rows(jnp.einsum(einsum, x, weight.astype(x.dtype)), tensor_dimension), name)


class Decoder(nnx.Module):
    """Layer weights are stacked along a first dimension whether or not layers are scanned, so checkpoints agree."""

    def __init__(self, config: ModelConfig, key: jax.Array) -> None:
        assert config.vocab_size is not None
        self.config = config
        width = config.base_emb_dim
        embedding_key, head_key, layers_key = jax.random.split(key, 3)
        # A tied head's logits should start near unit size, like an untied one's.
        unscaled_tied_head = config.logits_via_embedding and not config.normalize_embedding_logits
        deviation = width**-0.5 if unscaled_tied_head else 1.0
        self.embedding = _normal(embedding_key, (config.vocab_size, width), deviation, config)
        layer_keys = jax.random.split(layers_key, config.base_num_decoder_layers)
        self.layers = jax.vmap(functools.partial(Layer, config))(layer_keys)
        self.final_norm = RMSNorm(config)
        if not config.logits_via_embedding:
            self.head = _normal(head_key, (width, config.vocab_size), width**-0.5, config)

    def __call__(self, tokens: jax.Array, positions: jax.Array, segments: jax.Array) -> jax.Array:
        """The final hidden states, [rows, length, width]. `logits` takes any run of them."""
        config = self.config

        def apply(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
            return layer(x, positions, segments), None

        if config.remat_policy != "none":
            policy = jax.checkpoint_policies.save_only_these_names(*_KEPT[config.remat_policy])
            apply = jax.checkpoint(apply, policy=policy, prevent_cse=not config.scan_layers)
        # The lookup's gradient is summed in the table's type, and in bfloat16 a frequent token's sum stalls.
        x = by_rows(self.embedding[...].astype(jnp.float32)[tokens].astype(config.dtype))
        x, _ = jax.lax.scan(apply, x, self.layers, unroll=not config.scan_layers)
        return self.final_norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """[rows, length, vocabulary] in float32."""
        config = self.config
        head = self.embedding[...].T if config.logits_via_embedding else self.head[...]
        dtype = jnp.float32 if config.logits_dot_in_fp32 else hidden.dtype
        logits = jnp.einsum("bld,dv->blv", hidden.astype(dtype), head.astype(dtype), preferred_element_type=jnp.float32)
        if config.logits_via_embedding and config.normalize_embedding_logits:
            logits /= math.sqrt(config.base_emb_dim)
        return by_rows(logits, tensor_dimension=2)


def initial_weights(config: ModelConfig) -> Weights:
    return dict(nnx.to_pure_dict(nnx.state(Decoder(config, jax.random.key(config.init_weights_seed)))))


def decoder_with(config: ModelConfig, weights: Weights) -> Decoder:
    graph, state = nnx.split(jax.eval_shape(lambda: Decoder(config, jax.random.key(0))))
    nnx.replace_by_pure_dict(state, weights)
    return nnx.merge(graph, state)


def training_flops_per_token(config: ModelConfig, length: int) -> int:
    """As MaxText counts: forward and backward, attention at half for being causal, no recomputation."""
    assert config.vocab_size is not None
    width, heads = config.base_emb_dim, config.base_num_query_heads
    mlp = width * config.base_mlp_dim * (len(config.mlp_activations) + 1)
    attention = (2 * width * (heads + config.base_num_kv_heads) + length * heads) * config.head_dim
    return 6 * (config.base_num_decoder_layers * (mlp + attention) + width * config.vocab_size)
