"""The train step: a pure function of the state and a batch, as one device runs it."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from jsparse.data.batches import Batch
from jsparse.layouts.chunks import Compact, Selection
from jsparse.ops.active_rows import add_pool
from jsparse.optim.adam import ChunkedAdamState, chunked_adam
from jsparse.optim.schedules import warmup_cosine
from jsparse.optim.selection import POLICIES
from jsparse.parallel.split import Split
from jsparse.training.config import Optimizer
from jsparse.training.gradients import Objective, Weights
from jsparse.training.plan import SparsePlan


class TrainState(NamedTuple):
    """Everything that the next step depends on. The step number is also the place in the data."""

    step: Array
    key: Array
    """The run's random key, as raw data. Each step folds in its number."""
    params: Weights
    """float32 master weights."""
    rounded: Weights
    """The masters that feed matrix products, in the compute type. Kept, so that inactive rows are not cast again."""
    adam: ChunkedAdamState
    scores: Array
    """`[chunks]`: the running mean of each chunk's gradient norm."""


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
    """`step(state, batch, capacity=...)`. `plan` is `None` for dense training.

    `capacity` is the pool's size in lines, or `None` for a step in which every chunk is active.
    """

    def __init__(
        self, objective: Objective, plan: SparsePlan | None, splits: Mapping[str, Split], config: Optimizer, steps: int
    ) -> None:
        self.objective, self.plan, self.splits, self.clip = objective, plan, splits, config.grad_clip
        self.axis, self.implementation = objective.model.axis, objective.execution.backend
        self.schedule = functools.partial(
            warmup_cosine,
            peak=config.learning_rate,
            steps=steps,
            warmup_ratio=config.warmup_ratio,
            min_ratio=config.lr_min_ratio,
        )
        self.chunked = () if plan is None else plan.layout.names
        self.adam = chunked_adam(
            self.schedule,
            chunk_size=1 if plan is None else plan.layout.chunk_size,
            weight_decay=config.weight_decay,
            bias_correction=config.bias_correction,
            b1=config.adam_beta1,
            b2=config.adam_beta2,
            eps=config.adam_eps,
            decay_mask=lambda params: {name: leaf.ndim > 1 for name, leaf in params.items()},
            chunked=self.chunked,
            implementation=self.implementation,
        )

    def several(
        self, state: TrainState, batches: Batch, count: Array, *, capacity: int | None
    ) -> tuple[TrainState, Metrics]:
        """A step on each of the first `count` of `batches` `[steps, rows, tokens]`; the metrics are stacked.

        The others are computed and dropped, since a loop of unknown length would wait for the host at every turn.
        """
        step, length = functools.partial(self, capacity=capacity), len(batches.inputs)
        if length == 1:
            state, metrics = step(state, Batch(*(part[0] for part in batches)))
            return state, jax.tree.map(lambda x: x[None], metrics)
        return jax.lax.scan(lambda state, turn: step(state, *turn), state, (batches, jnp.arange(length) >= count))

    def __call__(
        self, state: TrainState, batch: Batch, dropped: ArrayLike = False, *, capacity: int | None
    ) -> tuple[TrainState, Metrics]:
        dropout_key, choice_key = jax.random.split(jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step))
        targets = self.objective.count_targets(batch)
        gradient = functools.partial(self.objective.gradient, state.params | state.rounded, batch, targets, dropout_key)

        active, selection = jnp.ones_like(state.scores, bool), None
        if self.plan is not None and capacity is not None:
            scores = state.scores
            if POLICIES[self.plan.selector.policy].probes:
                scores = jnp.sqrt(self._squared_norms(gradient(None)[1], None)[0])
            active = self.plan.choose(scores, choice_key, state.step)
            selection = self.plan.shard.selection(active, capacity)

        loss, grads = gradient(selection)
        chunk_squares, total_square = self._squared_norms(grads, selection)
        norm = jnp.sqrt(total_square)
        skip = ~(jnp.isfinite(loss) & jnp.isfinite(norm)) | dropped
        if self.clip:
            grads = optax.tree.scale(self.clip / jnp.maximum(norm, self.clip), grads)

        updates, adam = self.adam.update(grads, state.adam, state.params, active=selection, skip=skip)
        params, rounded = self._apply(state, updates, selection)
        scores = state.scores
        if self.plan is not None:
            scores = self.plan.selector.observe(scores, chunk_squares, active & ~skip)
        metrics = Metrics(loss, targets, norm, self.schedule(state.adam.count), skip, active)
        return TrainState(state.step + jnp.logical_not(dropped), state.key, params, rounded, adam, scores), metrics

    def _squared_norms(self, grads: Weights | Compact, selection: Selection | None) -> tuple[Array, Array]:
        """Of each chunk, and of the whole gradient, over all shards and with every parameter counted once."""
        dense, chunks = dict(grads.dense if isinstance(grads, Compact) else grads), jnp.zeros(0, jnp.float32)
        if self.plan is not None:
            shard = self.plan.shard
            if isinstance(grads, Compact) and selection is not None:
                chunks = shard.spread(selection.squared_norms(grads.pool, lines=shard.counted_lines()))
            else:
                chunks = shard.spread(shard.local.squared_norms({name: dense.pop(name) for name in self.chunked}))
        split = _sum_of_squares([g for name, g in dense.items() if name in self.splits])
        sums = self.axis.sum(jnp.append(chunks, split))
        chunks, split = sums[:-1], sums[-1]
        return chunks, chunks.sum() + split + _sum_of_squares([g for n, g in dense.items() if n not in self.splits])

    def _apply(
        self, state: TrainState, updates: Weights | Compact, selection: Selection | None
    ) -> tuple[Weights, Weights]:
        dense = updates.dense if isinstance(updates, Compact) else updates
        params = {name: state.params[name] + update for name, update in dense.items()}
        rounded = {name: params[name].astype(old.dtype) for name, old in state.rounded.items() if name in dense}
        if isinstance(updates, Compact) and selection is not None:
            arrays = [state.params, state.rounded] if state.rounded else [state.params]
            written = add_pool(arrays, updates.pool, selection, self.implementation)
            for results, leaves in zip((params, rounded), written, strict=False):
                results.update(leaves)
        return params, rounded


def _sum_of_squares(arrays: list[Array]) -> Array:
    """Matrices are reduced to vectors and all vectors together, since each reduction is a kernel launch."""
    vectors = [jnp.square(a).sum(axis=1) if a.ndim == 2 else jnp.square(a).ravel() for a in arrays]
    # Without the barrier XLA turns the sum of a concatenation back into many sums.
    return jax.lax.optimization_barrier(jnp.concatenate(vectors)).sum() if vectors else jnp.float32(0)
