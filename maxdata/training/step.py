"""The jitted programs: creating the state, a training step and an evaluation step."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from maxdata.config import ModelConfig, OptimizerConfig
from maxdata.config.schema import BATCH_AXES
from maxdata.data.digest import digest_lanes
from maxdata.distributed.layout import BatchLayout
from maxdata.model.decoder import Parameters, abstract_parameters, decoder_with, initial_weights, precision_of
from maxdata.model.lora import Weights, initial_adapters
from maxdata.model.loss import LossSums, loss_sums
from maxdata.training.optimizer import TrainState, apply_gradients, initial_state

Batch = dict[str, jax.Array]
Metrics = dict[str, Any]


class Programs:
    def __init__(self, model: ModelConfig, optimizer: OptimizerConfig, mesh: Mesh) -> None:
        self._model, self._optimizer, self._mesh = model, optimizer, mesh
        self._replicated = NamedSharding(mesh, PartitionSpec())
        abstract = abstract_parameters(model, mesh)
        shardings = Parameters(*jax.tree.map(lambda leaf: leaf.sharding, abstract))
        self._trained_shardings = shardings.trained
        frozen = shardings.weights if shardings.adapters else {}
        self._shardings = TrainState(self._replicated, *[shardings.trained] * 3, frozen)  # type: ignore[arg-type, call-arg]
        self.abstract_state: TrainState = jax.tree.map(
            lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            jax.eval_shape(self._initial_state, abstract),
            self._shardings,
        )

    def create_state(self, given: Parameters | None = None) -> TrainState:
        """What is not given is drawn at random. Each device creates only its own shards."""
        create = jax.jit(self._initial_state, out_shardings=self._shardings, donate_argnums=0)
        return create(given or Parameters({}, {}))

    def _initial_state(self, given: Parameters) -> TrainState:
        weights = given.weights or initial_weights(self._model)
        adapters = given.adapters or initial_adapters(self._model)
        return initial_state(adapters or weights, self._optimizer, weights if adapters else {})

    def train_step(self, layout: BatchLayout, schedule_steps: int) -> Any:
        """(state, batch) to (state, metrics). The state's buffers are donated."""

        def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            gradients, metrics = self.gradients(state, batch, layout)
            state, optimizer_metrics = apply_gradients(state, gradients, self._optimizer, schedule_steps)
            metrics["data/batch_digest"] = jnp.stack(digest_lanes(batch))
            metrics["row_targets"] = jnp.sum(batch["targets_segmentation"] > 0, axis=1)
            return state, metrics | optimizer_metrics

        return jax.jit(
            self._on_mesh(train_step),
            in_shardings=(self._shardings, layout.sharding),
            out_shardings=(self._shardings, self._replicated),
            donate_argnums=0,
        )

    def eval_step(self, layout: BatchLayout) -> Any:
        """(Parameters, batch) to the batch's (LossSums, number of targets)."""

        def eval_step(parameters: Parameters, batch: Batch) -> tuple[LossSums, jax.Array]:
            sums = jax.lax.map(functools.partial(self._loss_sums, parameters), _microbatches(batch, layout))
            return jax.tree.map(jnp.sum, sums), _count_targets(batch)

        return jax.jit(self._on_mesh(eval_step), in_shardings=(None, layout.sharding), out_shardings=self._replicated)

    def gradients(self, state: TrainState, batch: Batch, layout: BatchLayout) -> tuple[Weights, Metrics]:
        """Every target weighs the same, however the batch is cut into microbatches and shards."""
        targets = _count_targets(batch)

        def loss(params: Weights, microbatch: Batch) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            sums = self._loss_sums(dataclasses.replace(state, params=params).parameters, microbatch)
            lm_loss = sums.cross_entropy / jnp.maximum(targets, 1)
            z_loss = self._optimizer.z_loss_multiplier * sums.squared_log_normaliser / jnp.maximum(targets, 1)
            return lm_loss + z_loss, (lm_loss, z_loss)

        def accumulate(total: Weights, microbatch: Batch) -> tuple[Weights, tuple[jax.Array, jax.Array]]:
            gradients, losses = jax.grad(loss, has_aux=True)(state.params, microbatch)
            return jax.lax.with_sharding_constraint(optax.tree.add(total, gradients), self._trained_shardings), losses

        zeros = optax.tree.zeros_like(state.params, jnp.float32)
        gradients, losses = jax.lax.scan(accumulate, zeros, _microbatches(batch, layout))
        lm_loss, z_loss = map(jnp.sum, losses)
        return gradients, {
            "learning/loss": lm_loss + z_loss,
            "learning/lm_loss": lm_loss,
            "learning/z_loss": z_loss,
            "learning/total_weights": targets,
        }

    def _loss_sums(self, parameters: Parameters, batch: Batch) -> LossSums:
        batch = jax.tree.map(lambda field: jnp.maximum(field, 0), batch)  # Placeholders become padding.
        model = decoder_with(self._model, parameters.weights)
        with precision_of(self._model):
            hidden = model(batch["inputs"], batch["inputs_position"], batch["inputs_segmentation"], parameters.adapters)
            return loss_sums(model, hidden, batch["targets"], batch["targets_segmentation"] > 0)

    def _on_mesh(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def on_mesh(*arguments: Any) -> Any:
            with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
                return function(*arguments)

        return on_mesh


def _count_targets(batch: Batch) -> jax.Array:
    return jnp.sum(batch["targets_segmentation"] > 0)


def _microbatches(batch: Batch, layout: BatchLayout) -> Batch:
    """Drops the rows of an expansion. Microbatch k takes rows k, k + count, ..., which moves none between devices."""

    def split(field: jax.Array) -> jax.Array:
        field = field[: layout.computed_rows].reshape(-1, layout.microbatches, field.shape[1]).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(field, NamedSharding(layout.mesh, PartitionSpec(None, BATCH_AXES)))

    return dict(jax.tree.map(split, batch))
