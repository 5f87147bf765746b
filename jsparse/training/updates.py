"""The two kinds of optimizer state. Both take their steps through `chunked_adam`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jsparse.chunks.layout import Compact, Selection
from jsparse.chunks.pool import add_pool, read_pool, write_pool
from jsparse.config.training import Optimizer
from jsparse.optim.adam import ChunkedAdamState, chunked_adam
from jsparse.optim.rounding import round_stochastically
from jsparse.training.plan import SparsePlan
from jsparse.training.state import POOL, TrainState, Weights

RAMP_STEPS = 5
"""Adam's first step moves every weight by the whole rate, so a chunk that starts afresh takes its rate in parts."""


class FullUpdate:
    """Every weight that trains has a float32 master and moments, which an inactive chunk keeps."""

    def __init__(self, plan: SparsePlan | None, config: Optimizer, implementation: str | None) -> None:
        chunk_size, chunked = (1, ()) if plan is None else (plan.layout.chunk_size, plan.layout.names)
        self.adam = _adam(config, chunk_size=chunk_size, chunked=chunked, implementation=implementation)
        self.implementation = implementation

    def init(self, trained: Weights) -> tuple[ChunkedAdamState, Array]:
        """The moments of `trained`, and the pool of master weights, in their whole form."""
        return self.adam(0).init(trained), jnp.zeros(0, jnp.float32)

    def step(
        self, state: TrainState, grads: Weights | Compact, selection: Selection | None, rate: Array, skip: Array
    ) -> TrainState:
        updates, adam = self.adam(rate).update(grads, state.adam, state.params, active=selection, skip=skip)
        if selection is None:
            return _add(state, updates)._replace(adam=adam)
        arrays = [state.params, state.rounded] if state.rounded else [state.params]
        params, *rounded = add_pool(arrays, updates.pool, selection, self.implementation)
        state = _add(state, updates.dense)
        return state._replace(params=state.params | params, rounded=state.rounded | dict(*rounded), adam=adam)

    def reselect(self, state: TrainState, active: Array, key: Array) -> TrainState:
        return state


class CompactUpdate:
    """Only the active chunks have masters and moments. They lie in pools like the gradient, so Adam is elementwise.

    The model reads bfloat16 weights, to which every step writes the masters. Adam counts the steps of each pool line.
    """

    def __init__(self, plan: SparsePlan, config: Optimizer, implementation: str | None) -> None:
        self.adam = _adam(config, chunk_size=1, chunked=[POOL])
        self.plan, self.implementation = plan, implementation

    def init(self, trained: Weights) -> tuple[ChunkedAdamState, Array]:
        master = jnp.zeros((self.plan.whole_capacity, self.plan.layout.chunk_size), jnp.float32)
        return self.adam(0).init(trained | {POOL: master}), master

    def step(
        self, state: TrainState, grads: Weights | Compact, selection: Selection | None, rate: Array, skip: Array
    ) -> TrainState:
        assert isinstance(grads, Compact) and selection is not None
        decaying = {name: state.params[name] for name in grads.dense}
        # A product, since XLA would take a pool of zeros here for the gradient's, and keep it through the step.
        decaying[POOL] = state.master * ~selection.bias_lines()[:, None]
        owned = {POOL: jnp.arange(selection.capacity) < selection.starts[-1]}
        updates, adam = self.adam(rate).update(
            grads.dense | {POOL: grads.pool}, state.adam, decaying, active=owned, skip=skip
        )
        master = state.master + jnp.minimum(adam.chunk_counts / RAMP_STEPS, 1)[:, None] * updates.pop(POOL)
        params = state.params | write_pool(state.params, master, selection, self.implementation)
        return _add(state._replace(params=params, adam=adam, master=master), updates)

    def reselect(self, state: TrainState, active: Array, key: Array) -> TrainState:
        """Move the pools to the choice `active`: chunks that stay keep their state, and newcomers start afresh."""
        shard, capacity = self.plan.shard, len(state.master)
        old, new = (shard.selection(mask, capacity) for mask in (state.rested == 0, active))

        # To the nearest bfloat16, a chunk would lose every update under half a unit in the last place, each time.
        lines = old.lines()
        keys = jax.vmap(functools.partial(jax.random.fold_in, key))(shard.numbers_of(lines))
        leaves = ~new.active[lines.chunk] & ~old.bias_lines()
        settled = jnp.where(leaves[:, None], jax.vmap(round_stochastically)(state.master, keys), state.master)
        written = write_pool(state.params, settled, old, self.implementation)

        lines = new.lines()
        source = jnp.where(lines.owned & old.active[lines.chunk], old.starts[lines.chunk] + lines.column, capacity)
        pools = [state.master, state.adam.mu[POOL], state.adam.nu[POOL], state.adam.chunk_counts]
        for i in range(len(pools)):
            # A pool cannot move in place. Without the barrier XLA holds their copies and `settled` all at once.
            written, pools = jax.lax.optimization_barrier((written, pools))
            pools[i] = jnp.take(pools[i], source, axis=0, mode="fill", fill_value=0)
        master, mu, nu, counts = pools
        master = read_pool(written, master, new, ~old.active, self.implementation)
        adam = ChunkedAdamState(state.adam.count, counts, state.adam.mu | {POOL: mu}, state.adam.nu | {POOL: nu})
        return state._replace(params=state.params | written, adam=adam, master=master)


def _adam(config: Optimizer, **chunks: Any) -> Callable[[Any], optax.GradientTransformationExtraArgs]:
    """The transformation, given this step's rate."""
    return functools.partial(
        chunked_adam,
        weight_decay=config.weight_decay,
        bias_correction=config.bias_correction,
        b1=config.adam_beta1,
        b2=config.adam_beta2,
        eps=config.adam_eps,
        decay_mask=lambda params: {name: leaf.ndim > 1 for name, leaf in params.items()},
        **chunks,
    )


def _add(state: TrainState, updates: Weights) -> TrainState:
    """Add full-size updates, and round the sums that have a copy."""
    params = {name: state.params[name] + update for name, update in updates.items()}
    rounded = {name: params[name].astype(old.dtype) for name, old in state.rounded.items() if name in params}
    return state._replace(params=state.params | params, rounded=state.rounded | rounded)
