"""The train step: a pure function of the state and a batch, as one device runs it."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jsparse.chunks.layout import Compact, Selection
from jsparse.chunks.selection import POLICIES
from jsparse.config.training import Optimizer
from jsparse.data.batches import Batch
from jsparse.optim.schedules import Schedule
from jsparse.parallel.split import Split
from jsparse.training.gradients import Objective
from jsparse.training.plan import SparsePlan
from jsparse.training.state import TrainState, Weights
from jsparse.training.updates import CompactUpdate, FullUpdate

PROBE_RANK = 16
"""Directions of a probe. A squared norm's standard error is then at most 35%, far below the sampling noise."""


class Metrics(NamedTuple):
    loss: Array
    targets: Array
    """The number of tokens that `loss` is the mean of."""
    grad_norm: Array
    lr: Array
    skipped: Array
    """Whether the loss or the gradient was not finite, so that the step changed nothing."""
    active: Array
    """bool `[chunks]`; empty in dense training."""


class Step:
    """`step(state, batch, schedule=..., capacity=...)`. `plan` is `None` for dense training.

    `capacity` is the pool's size in lines, or `None` for a step in which every chunk is active. Where the plan holds a
    selection for several steps, `reselect` must run before each step that `plan.reselects`.
    """

    def __init__(
        self, objective: Objective, plan: SparsePlan | None, splits: Mapping[str, Split], config: Optimizer
    ) -> None:
        self.objective, self.plan, self.splits, self.clip = objective, plan, splits, config.grad_clip
        self.axis = objective.model.axis
        settings = config, objective.execution.backend
        self.update = CompactUpdate(plan, *settings) if plan and plan.compact else FullUpdate(plan, *settings)

    def several(
        self, state: TrainState, batches: Batch, count: Array, schedule: Schedule, *, capacity: int | None
    ) -> tuple[TrainState, Metrics]:
        """A step on each of the first `count` of `batches` `[steps, rows, tokens]`; the metrics are stacked.

        The others are computed and dropped, since a loop of unknown length would wait for the host at every turn.
        """
        step, length = functools.partial(self, schedule=schedule, capacity=capacity), len(batches.inputs)
        if length == 1:
            state, metrics = step(state, _first(batches))
            return state, jax.tree.map(lambda x: x[None], metrics)
        return jax.lax.scan(lambda state, turn: step(state, *turn), state, (batches, jnp.arange(length) >= count))

    def __call__(
        self, state: TrainState, batch: Batch, dropped: ArrayLike = False, *, schedule: Schedule, capacity: int | None
    ) -> tuple[TrainState, Metrics]:
        active, selection = jnp.ones_like(state.scores, bool), None
        if self.plan is not None and capacity is not None:
            active = state.rested == 0 if self.plan.holds else self._choose(self.plan, state, batch)
            selection = self.plan.shard.selection(active, capacity)

        loss, grads = self.objective.gradient(state.weights, batch, _keys(state).dropout, selection)
        chunk_squares, total_square = self._squared_norms(grads, selection)
        norm = jnp.sqrt(total_square)
        skip = ~(jnp.isfinite(loss) & jnp.isfinite(norm)) | dropped
        if self.clip:
            grads = optax.tree.scale(self.clip / jnp.maximum(norm, self.clip), grads)

        rate = schedule(state.adam.count)
        metrics = Metrics(loss, self.objective.count_targets(batch), norm, rate, skip, active)
        state = self.update.step(state, grads, selection, rate, skip)
        if self.plan is not None:
            state = state._replace(scores=self.plan.selector.observe(state.scores, chunk_squares, active & ~skip))
        return state._replace(step=state.step + jnp.logical_not(dropped)), metrics

    def reselect(self, state: TrainState, batches: Batch) -> TrainState:
        """Choose the chunks that the next steps hold. A probe reads the first of `batches`."""
        assert self.plan is not None
        active = self._choose(self.plan, state, _first(batches))
        state = self.update.reselect(state, active, _keys(state).rounding)
        return state._replace(rested=jnp.where(active, 0, state.rested + 1))

    def scores(self, plan: SparsePlan, state: TrainState, batch: Batch) -> Array:
        """`[chunks]`: the gradient norms that the policy goes by."""
        probe, keys = POLICIES[plan.selector.policy].probe, _keys(state)
        if probe is None:
            return state.scores
        if probe == "exact":
            squares = self._squared_norms(self.objective.gradient(state.weights, batch, keys.dropout, None)[1], None)[0]
        else:
            directions = plan.shard.directions(keys.probe, PROBE_RANK)
            projections = self.objective.project(state.weights, batch, keys.dropout, plan.shard.local, directions)
            squares = plan.shard.squared_norms_from(projections)
        return jnp.sqrt(jnp.where(jnp.isfinite(squares), squares, 0))

    def _choose(self, plan: SparsePlan, state: TrainState, batch: Batch) -> Array:
        rested = state.rested if plan.holds else 0
        return plan.selector.choose(
            self.scores(plan, state, batch), _keys(state).choice, plan.allowance(state.step), rested
        )

    def _squared_norms(self, grads: Weights | Compact, selection: Selection | None) -> tuple[Array, Array]:
        """Of each chunk, and of the whole gradient, over all shards and with every parameter counted once."""
        dense, chunks = dict(grads.dense if isinstance(grads, Compact) else grads), jnp.zeros(0, jnp.float32)
        if self.plan is not None:
            shard = self.plan.shard
            if isinstance(grads, Compact) and selection is not None:
                chunks = shard.spread(selection.squared_norms(grads.pool, lines=shard.counted_lines()))
            else:
                chunks = shard.spread(shard.local.squared_norms({name: dense.pop(name) for name in shard.local.names}))
        split = _sum_of_squares([g for name, g in dense.items() if name in self.splits])
        sums = self.axis.sum(jnp.append(chunks, split))
        chunks, split = sums[:-1], sums[-1]
        return chunks, chunks.sum() + split + _sum_of_squares([g for n, g in dense.items() if n not in self.splits])


class _Keys(NamedTuple):
    dropout: Array
    choice: Array
    probe: Array
    rounding: Array


def _keys(state: TrainState) -> _Keys:
    return _Keys(*jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step), 4))


def _first(batches: Batch) -> Batch:
    return Batch(*(part[0] for part in batches))


def _sum_of_squares(arrays: list[Array]) -> Array:
    """Matrices are reduced to vectors and all vectors together, since each reduction is a kernel launch."""
    vectors = [jnp.square(a).sum(axis=1) if a.ndim == 2 else jnp.square(a).ravel() for a in arrays]
    # Without the barrier XLA turns the sum of a concatenation back into many sums.
    return jax.lax.optimization_barrier(jnp.concatenate(vectors)).sum() if vectors else jnp.float32(0)
