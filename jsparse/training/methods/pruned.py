"""Training sparse weights: regrowth at a fixed number of non-zeros, and gradual pruning down to it."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.models.sparse import SparseMatrix
from jsparse.names import named_leaves
from jsparse.optim.factory import OptimizerFactory
from jsparse.sparse.layer import Connectivity
from jsparse.sparse.regrow import rewire
from jsparse.tasks.pruned import PrunedTask
from jsparse.training.methods.base import Gradient, Method
from jsparse.training.methods.full import FullMethod
from jsparse.training.objective import Aux, Bind, Loss, Objective
from jsparse.training.state import TrainState, Weights


class _Scheduled(FullMethod):
    """All weights that are not zero train, and the pattern changes every `interval` steps up to step `end`."""

    smaller_state = "a lower `weight_density`"
    steady_from = 1

    def __init__(self, config: Any, objective: Objective, optimizer: OptimizerFactory) -> None:
        super().__init__(config, objective, optimizer)
        assert isinstance(objective.task, PrunedTask)
        self.task, self.pruning, self.sparse = objective.task, objective.task.pruning, objective.task.matrices
        self.interval = 1 if self.pruning.weight_schedule == "fixed" else self.pruning.prune_interval
        self.end = -1

    def describe(self) -> str:
        pruning = self.pruning
        layers = "the MLPs" if pruning.sparse_layers == "mlp" else "attention and the MLPs"
        cells = "single weights" if pruning.weight_block == 1 else f"blocks of {pruning.weight_block}"
        return f"{layers} at {100 * pruning.weight_density:.3g}% density in {cells} ({pruning.weight_schedule})"

    def notes(self, steps: int) -> Iterator[str]:
        pruning = self.pruning
        if pruning.weight_schedule != "fixed" and pruning.prune_interval >= pruning.prune_until * steps:
            effect = "nothing regrows" if pruning.stores_sparse else "all is pruned at once"
            yield f"the run is too short for `prune_interval` {pruning.prune_interval}, so {effect}; give a lower one"

    def why_not_fsdp(self) -> str | None:
        return Method.why_not_fsdp(self)

    def reschedule(self, steps: int) -> None:
        """Only the first length counts, since `move` is compiled with it."""
        if self.end < 0:
            self.end = min(round(self.pruning.prune_until * steps), steps - 1)

    def progress(self, step: Array) -> Array:
        return jnp.where(step >= self.end, 1, step / max(self.end, 1))


class Regrowth(_Scheduled):
    """The state holds the non-zeros only. A move changes their masks, and the host then builds the patterns."""

    def moves(self, step: int) -> bool:
        return self.pruning.weight_schedule != "fixed" and 0 < step < self.end and step % self.interval == 0

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        # `remat` hands the patterns back as new arrays, which would pass for changed ones.
        gradient = super().gradient(state, batch, variant)
        return gradient._replace(aux=gradient.aux._replace(changes={}))

    def updates(self, state: TrainState, gradient: Gradient, learning_rate: Array, skip: Array) -> tuple[Weights, Any]:
        updates, opt_state = super().updates(state, gradient, learning_rate, skip)
        if (
            self.pruning.weight_block == 1 and self.optimizer.custom is None
        ):  # These are vectors, which ours do not decay.
            decay = jnp.where(skip, 0, learning_rate * self.optimizer.config.weight_decay)
            updates |= {m.values: updates[m.values] - decay * state.params[m.values] for m in self.sparse}
        return updates, opt_state

    def move(self, state: TrainState, batch: Any) -> TrainState:
        """Move the smallest cells of every matrix. They begin anew at zero, as does their optimizer state."""
        fraction = self.pruning.regrow_share * (1 + jnp.cos(jnp.pi * self.progress(state.step))) / 2
        params, sources = dict(state.params), {}
        for matrix, scores in zip(self.sparse, self._scores(state, batch), strict=True):
            params[matrix.mask], sources[matrix.values] = _regrown(matrix, state.params, scores, fraction)

        def carried(path: Any, leaf: Any) -> Any:
            name = jax.tree_util.keystr(path[-1:], simple=True)
            if name not in sources or leaf.shape != params[name].shape:
                return leaf
            return leaf.at[sources[name]].get(mode="fill", fill_value=0)

        params, opt_state = jax.tree.map_with_path(carried, (params, state.opt_state))
        return state._replace(params=params, opt_state=opt_state)

    def on_host(self, state: TrainState) -> TrainState:
        params = dict(state.params)
        for matrix in self.sparse:
            pattern = matrix.pattern(np.asarray(params[matrix.mask]))
            for name, index in zip(self._index_names[matrix.layer], jax.tree.leaves(pattern), strict=True):
                array, where = np.asarray(index), params[name].sharding
                params[name] = jax.make_array_from_callback(array.shape, where, array.__getitem__)
        return state._replace(params=params)

    def _scores(self, state: TrainState, batch: Any) -> list[Array]:
        """Score the cells of each matrix, `[cells]`. The empty ones with the highest scores grow."""
        if self.pruning.weight_schedule == "set":
            keys = state.step_keys()
            return [
                jax.random.uniform(jax.random.fold_in(keys.choice, i), (m.cells,)) for i, m in enumerate(self.sparse)
            ]
        dense = {matrix.weight: matrix.dense(state.params) for matrix in self.sparse}

        def differentiate(loss: Loss, bind: Bind, weights: Weights, part: Any) -> Weights:
            return jax.grad(lambda some: loss(bind(weights | some))[0])({name: weights[name] for name in dense})

        grads = self._dense_objective.summed(differentiate, state._replace(params=state.params | dense), batch)
        return [jnp.nan_to_num(matrix.sizes(matrix.cut(grads[matrix.weight]))) for matrix in self.sparse]

    @functools.cached_property
    def _dense_objective(self) -> Objective:
        """The same loss, of the model with its zeros filled in, which have gradients too."""
        model = self.task.dense_model(self.model_info.layers, self.objective.execution)
        model_info = dataclasses.replace(self.model_info, model=model, roles=self.task.roles(model))
        return dataclasses.replace(self.objective, model_info=model_info)

    @functools.cached_property
    def _index_names(self) -> dict[str, list[str]]:
        """For each sparse layer, the names of its pattern's leaves, in their order."""
        names = named_leaves(nnx.state(self.model_info.model, Connectivity))
        return {m.layer: [name for name in names if name.startswith(f"{m.layer}.")] for m in self.sparse}


class GradualPruning(_Scheduled):
    """Dense matrices, in which a cell that is all zero stays so. The zeros are the only record of the pattern.

    The share of cells that is yet to go falls with the cube of the time that is left (Zhu and Gupta's schedule).
    """

    smaller_state = "another `weight_schedule`"

    def moves(self, step: int) -> bool:
        return step == self.end or (0 < step < self.end and step % self.interval == 0)

    def will_shrink(self, step: int) -> bool:
        return step <= self.end

    def dense_gradient(self, state: TrainState, batch: Any) -> tuple[tuple[Array, Aux], Weights]:
        value, grads = super().dense_gradient(state, batch)
        return value, self._masked(grads, state)

    def updates(self, state: TrainState, gradient: Gradient, learning_rate: Array, skip: Array) -> tuple[Weights, Any]:
        updates, opt_state = super().updates(state, gradient, learning_rate, skip)
        return self._masked(updates, state), opt_state

    def move(self, state: TrainState, batch: Any) -> TrainState:
        left, removed = (1 - self.progress(state.step)) ** 3, {}
        for matrix in self.sparse:
            weight, count = state.params[matrix.weight], matrix.count + _share(left, matrix.cells - matrix.count)
            kept = _largest(matrix.sizes(matrix.cut(weight)), count)
            removed[matrix.weight] = jnp.where(matrix.spread(kept), 0, -weight)
        return state.added(removed)

    def _masked(self, arrays: Weights, state: TrainState) -> Weights:
        occupied = {m: m.sizes(m.cut(state.params[m.weight])) != 0 for m in self.sparse}
        return arrays | {m.weight: jnp.where(m.spread(cells), arrays[m.weight], 0) for m, cells in occupied.items()}


def _regrown(matrix: SparseMatrix, params: Weights, scores: Array, fraction: Array) -> tuple[Array, Array]:
    """Return the new mask, and for each of its cells the place among the old values, or one past them if it is new."""
    count, occupied = matrix.count, matrix.occupied(params[matrix.mask])
    moved = jnp.minimum(_share(fraction, count), matrix.cells - count)
    best_empty = jnp.argsort(-jnp.where(occupied, -1, scores), stable=True)[:count]
    positions, sources = rewire(matrix.positions(occupied), matrix.sizes(params[matrix.values]), best_empty, moved)
    return jnp.packbits(jnp.zeros_like(occupied).at[positions].set(True, unique_indices=True)), sources


def _share(fraction: Array, count: int) -> Array:
    """Above 2^24, float32 may round `count` up."""
    return jnp.minimum(jnp.round(fraction * count).astype(jnp.int32), count)


def _largest(scores: Array, count: Array) -> Array:
    """Mark the `count` largest of `scores` `[n]`. Of equal ones, the first win."""
    first = jnp.arange(len(scores)) < count
    return jnp.zeros_like(scores, bool).at[jnp.argsort(-scores, stable=True)].set(first, unique_indices=True)
