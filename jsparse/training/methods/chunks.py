"""Training the chunks of rows that a policy picks, with optimizer state for all of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse.chunks.layout import Selection
from jsparse.chunks.pool import add_pool
from jsparse.layers.chunks import sparse_value_and_grad
from jsparse.layers.probe import project_gradients
from jsparse.optim.adam import count_slices
from jsparse.optim.factory import OptimizerFactory
from jsparse.optim.muon import Matrix
from jsparse.parallel.chunks import Places
from jsparse.training.methods.base import Gradient, Method
from jsparse.training.methods.chunk_plan import SparsePlan
from jsparse.training.objective import Bind, Loss, Objective
from jsparse.training.state import Storage, TrainState, Weights

PROBE_RANK = 16
"""Directions of a probe. A squared norm's standard error is then at most 35%, far below the sampling noise."""


class Selected(NamedTuple):
    selection: Selection | None
    """This shard's; `None` in a dense step."""
    squared_norms: Array
    """`[chunks]`, of the gradient before clipping."""


class ChunkMethod(Method):
    """Every weight has a float32 master and optimizer state, which an inactive chunk keeps.

    A step's variant is the size of its pool in lines, or `None` if every chunk is active.
    """

    def __init__(
        self, objective: Objective, rule: OptimizerFactory, plan: SparsePlan, storage: Storage | None = None
    ) -> None:
        super().__init__(objective, rule, storage or objective.model_info.storage(frozen=()))
        self.plan, self.interval, self.steady_from = plan, plan.interval, plan.steady_from
        self.matrices = {layer.weight: Matrix() for layer in plan.layout.layers}
        if not rule.is_adam and self.model_info.axis.size > 1:
            raise ValueError(
                "with `tensor_parallel`, chunks train with Adam only; give `optimizer` adam, or `method` window"
            )

    def init(self, state: TrainState) -> TrainState:
        # All chunks count as active until the first selection.
        rested = jnp.zeros(self.plan.layout.n_chunks * self.plan.holds, jnp.int32)
        opt_state = self._rule(0).init(self.trained(state.params))
        return state._replace(opt_state=opt_state, scores=self.plan.selector.init(), rested=rested)

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        if variant is None:
            (loss, changes), grads = self.dense_gradient(state, batch)
            chunks, total = self._dense_norms(grads)
            return Gradient(loss, changes, grads, total, jnp.ones_like(state.scores, bool), Selected(None, chunks))
        active, shard = state.rested == 0 if self.plan.holds else self._choose(state, batch), self.plan.shard
        selection, options = shard.selection(active, variant), {"sparse_dx": self.plan.config.sparse_dx}

        def differentiate(loss: Loss, bind: Bind, weights: Weights, part: Any) -> Any:
            compute = sparse_value_and_grad(loss, has_aux=True, implementation=self.rule.implementation, **options)
            value, grads = compute(bind(weights), selection)
            return value, grads._replace(dense=self.unfrozen(grads.dense))

        (loss, changes), grads = self.objective.summed(differentiate, state.weights, batch, state.step_keys().dropout)
        local = selection.squared_norms(grads.pool, lines=shard.counted_lines())
        chunks, total = self.squared_norms(grads.dense, shard.spread(local))
        return Gradient(loss, changes, grads, total, active, Selected(selection, chunks))

    def step(self, state: TrainState, gradient: Gradient, rate: Array, skip: Array) -> TrainState:
        selection, squared_norms = gradient.extra
        state = self.update(state, gradient.grads, selection, rate, skip)
        return state._replace(scores=self.plan.selector.observe(state.scores, squared_norms, gradient.active & ~skip))

    def update(
        self, state: TrainState, grads: Any, selection: Selection | None, rate: Array, skip: Array
    ) -> TrainState:
        rule, params = self._rule(rate), self.trained(state.params)
        updates, opt_state = rule.update(grads, state.opt_state, params, active=selection, skip=skip)
        if selection is None:
            return state.added(updates)._replace(opt_state=opt_state)
        arrays = [state.params, state.compute_params] if state.compute_params else [state.params]
        params, *copies = add_pool(arrays, updates.pool, selection, self.rule.implementation)
        state = state.added(updates.dense)
        return state._replace(
            params=state.params | params, compute_params=state.compute_params | dict(*copies), opt_state=opt_state
        )

    def move(self, state: TrainState, batch: Any) -> TrainState:
        """Choose the chunks that the next steps hold."""
        active = self._choose(state, batch)
        return self.hand_over(state, active)._replace(rested=jnp.where(active, 0, state.rested + 1))

    def hand_over(self, state: TrainState, active: Array) -> TrainState:
        """`state`, made ready for the choice `active`."""
        return state

    def moves(self, step: int) -> bool:
        return self.plan.reselects(step)

    def variant(self, step: int) -> int | None:
        return self.plan.capacity(step)

    def share(self, active: np.ndarray) -> float:
        """In the unit of the budget."""
        return float(np.average(active, weights=self.plan.selector.costs))

    def state_splits(self, state: TrainState) -> Mapping[str, Any]:
        return {**self.model_info.splits, "chunk_counts": Places(self._places_of_counts)}

    def scores(self, state: TrainState, batch: Any) -> Array:
        """`[chunks]`: the gradient norms that the policy goes by."""
        probe, keys, shard = self.plan.policy.probe, state.step_keys(), self.plan.shard
        if probe is None:
            return state.scores
        if probe == "exact":
            squares = self._dense_norms(self.dense_gradient(state, batch)[1])[0]
        else:
            directions = shard.directions(keys.probe, PROBE_RANK)

            def project(loss: Loss, bind: Bind, weights: Weights, part: Any) -> list[Array]:
                return project_gradients(lambda model: loss(model)[0], bind(weights), shard.local, directions)

            squares = shard.squared_norms_from(self.objective.summed(project, state.weights, batch, keys.dropout))
        return jnp.sqrt(jnp.where(jnp.isfinite(squares), squares, 0))

    def _choose(self, state: TrainState, batch: Any) -> Array:
        plan, scores = self.plan, self.scores(state, batch)
        return plan.selector.choose(
            scores, state.step_keys().choice, plan.allowance(state.step), state.rested if plan.holds else 0
        )

    def _rule(self, rate: Any) -> optax.GradientTransformationExtraArgs:
        return self.rule.at(rate, self.matrices, chunk_size=self.plan.layout.chunk_size, chunked=self.plan.layout.names)

    def _dense_norms(self, grads: Weights) -> tuple[Array, Array]:
        dense, shard = dict(grads), self.plan.shard
        chunks = shard.spread(shard.local.squared_norms({name: dense.pop(name) for name in shard.local.names}))
        return self.squared_norms(dense, chunks)

    def _places_of_counts(self) -> tuple[Any, int]:
        layout, shard = self.plan.layout, self.plan.shard
        layer_of = {name: i for i, layer in enumerate(layout.layers) for name in layer.names}
        places = []
        for name, where in count_slices(self.model_info.shapes, layout.chunk_size, layout.names).items():
            i = layer_of[name]
            places.append(where.start + shard.ids[:, slice(*shard.local.offsets[i : i + 2])] - layout.offsets[i])
        return np.hstack(places).ravel(), where.stop
