"""AdamW with clipping."""

import dataclasses
import re
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import optax

from maxdata.config import OptimizerConfig
from maxdata.model.decoder import Parameters
from maxdata.model.lora import Weights
from maxdata.run.schedule import Schedule


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """Plain trees of arrays, so that checkpoints do not depend on how Optax or Flax nest theirs."""

    step: jax.Array
    params: Weights
    mu: Weights
    nu: Weights  # Always float32: in bfloat16, a decay close to 1 rounds to none.
    frozen: Weights  # With LoRA, the model's weights; `params` are then the adapters. No checkpoint holds these.

    @property
    def parameters(self) -> Parameters:
        return Parameters(self.frozen, self.params) if self.frozen else Parameters(self.params, {})

    def stored(self) -> dict[str, Any]:
        return {"step": self.step, "params": self.params, "mu": self.mu, "nu": self.nu}


def initial_state(params: Weights, config: OptimizerConfig, frozen: Weights | None = None) -> TrainState:
    mu, nu = optax.tree.zeros_like(params, config.mu_dtype), optax.tree.zeros_like(params, jnp.float32)
    return TrainState(jnp.zeros((), jnp.int32), params, mu, nu, frozen or {})


def weight_names(params: Weights) -> Weights:
    return dict(jax.tree.map_with_path(lambda path, _: "/".join(entry.key for entry in path), params))


def round_stochastically(exact: jax.Array, key: jax.Array) -> jax.Array:
    """To one of the two nearest bfloat16 values, with odds that keep the mean, so that small updates add up.

    A bfloat16 is the upper half of a float32. The random bits depend on the key and the place, and not on the mesh.
    """
    bits = exact.view(jnp.uint32) + jax.random.bits(key, exact.shape, jnp.uint16)
    rounded = (bits >> 16).astype(jnp.uint16).view(jnp.bfloat16)
    return jnp.where(jnp.isfinite(exact), rounded, exact.astype(jnp.bfloat16))


def apply_gradients(
    state: TrainState, gradients: Weights, config: OptimizerConfig, schedule: Schedule, seed: int = 0
) -> tuple[TrainState, dict[str, jax.Array]]:
    """`gradients` are float32, and so is the arithmetic, whatever the stored types."""
    raw_norm = optax.tree.norm(gradients)
    threshold = config.gradient_clipping_threshold
    clipping = threshold / jnp.maximum(raw_norm, threshold) if threshold else jnp.ones(())
    adam = optax.scale_by_adam(config.adam_b1, config.adam_b2, config.adam_eps, config.adam_eps_root)
    moments = optax.ScaleByAdamState(state.step, optax.tree.cast(state.mu, jnp.float32), state.nu)
    directions, moments = adam.update(optax.tree.scale(clipping, gradients), moments)
    rate = jnp.asarray(schedule.rate(state.step, jnp), jnp.float32)

    def update(name: str, weight: jax.Array, direction: jax.Array) -> jax.Array:
        decay = 0 if any(re.search(pattern, name) for pattern in config.adamw_mask) else config.adam_weight_decay
        exact = weight.astype(jnp.float32)
        exact -= rate * (direction + decay * exact)
        if weight.dtype == jnp.float32:
            return exact
        key = jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), zlib.crc32(name.encode())), state.step)
        return round_stochastically(exact, key)

    params = jax.tree.map(update, weight_names(state.params), state.params, directions)
    metrics = {
        "learning/raw_grad_norm": raw_norm,
        "learning/grad_norm": raw_norm * clipping,
        "learning/param_norm": optax.tree.norm(optax.tree.cast(params, jnp.float32)),
        "learning/current_learning_rate": rate,
    }
    return TrainState(
        state.step + 1, params, optax.tree.cast_like(moments.mu, state.mu), moments.nu, state.frozen
    ), metrics
