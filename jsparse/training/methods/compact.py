"""Training chunks with compact state: only the active ones have master weights and optimizer state."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.chunks.layout import Compact, Selection
from jsparse.chunks.pool import read_pool, write_pool
from jsparse.optim.factory import OptimizerFactory
from jsparse.optim.rounding import round_stochastically
from jsparse.parallel.chunks import Places
from jsparse.training.methods.chunk_plan import SparsePlan
from jsparse.training.methods.chunks import ChunkMethod
from jsparse.training.methods.pool_rules import POOL, ByChunk, ByLine
from jsparse.training.objective import Objective
from jsparse.training.state import TrainState


class CompactChunkMethod(ChunkMethod):
    """The masters lie in a pool like the gradient's. Every step writes them to the weights that the model reads."""

    smaller_state = "a lower `active_fraction`"

    def __init__(self, objective: Objective, rule: OptimizerFactory, plan: SparsePlan) -> None:
        model_info = objective.model_info
        frozen = () if plan.config.train_embeddings else model_info.roles.embeddings
        super().__init__(objective, rule, plan, model_info.storage(frozen=frozen, partial=plan.layout.names))
        self.pool_rule = ByLine(rule) if rule.is_adam else ByChunk(rule, plan.layout, plan.unsharded_capacity)

    def init(self, state: TrainState) -> TrainState:
        layout = self.plan.layout
        master = jnp.zeros((self.plan.unsharded_capacity, layout.chunk_size), jnp.float32)
        opt_state = self.pool_rule.init(self.trained(state.params), master)
        rested = jnp.ones(layout.n_chunks, jnp.int32)  # The pool starts with no chunk in it.
        return state._replace(opt_state=opt_state, scores=self.plan.selector.init(), rested=rested, master=master)

    def update(
        self, state: TrainState, grads: Any, selection: Selection | None, rate: Array, skip: Array
    ) -> TrainState:
        assert selection is not None
        params = Compact(self.trained(state.params), state.master)
        updates, opt_state = self.pool_rule.update(grads, state.opt_state, params, selection, rate, skip)
        master = state.master + updates.pool
        written = write_pool(state.params, master, selection, self.rule.implementation)
        return state._replace(params=state.params | written, opt_state=opt_state, master=master).added(updates.dense)

    def hand_over(self, state: TrainState, active: Array) -> TrainState:
        """Chunks that stay keep their masters, and newcomers get theirs from the weights."""
        shard, capacity, implementation = self.plan.shard, len(state.master), self.rule.implementation
        old, new = (shard.selection(mask, capacity) for mask in (state.rested == 0, active))

        # To the nearest bfloat16, a chunk would lose every update under half a unit in the last place, each time.
        settled, lines = state.master, old.lines()
        if all(state.params[layer.weight].dtype == jnp.bfloat16 for layer in old.layout.layers):
            keys = jax.vmap(functools.partial(jax.random.fold_in, state.step_keys().rounding))(shard.numbers_of(lines))
            leaves = ~new.active[lines.chunk] & ~old.bias_lines()
            settled = jnp.where(leaves[:, None], jax.vmap(round_stochastically)(state.master, keys), state.master)
        written = write_pool(state.params, settled, old, implementation)

        lines = new.lines()
        source = jnp.where(lines.owned & old.active[lines.chunk], old.starts[lines.chunk] + lines.column, capacity)
        pools = [state.master, *self.pool_rule.pools(state.opt_state)]
        for i in range(len(pools)):
            # A pool cannot move in place. Without the barrier XLA holds their copies and `settled` all at once.
            written, pools = jax.lax.optimization_barrier((written, pools))
            pools[i] = jnp.take(pools[i], source, axis=0, mode="fill", fill_value=0)
        master = read_pool(written, pools[0], new, ~old.active, implementation)
        opt_state = self.pool_rule.moved(state.opt_state, pools[1:], master, new)
        return state._replace(params=state.params | written, opt_state=opt_state, master=master)

    def state_splits(self, state: TrainState) -> Mapping[str, Any]:
        """Unsharded, the pools hold the active chunks in the order of their ids."""
        by_line = Places(lambda: self._places_of_lines(state.rested == 0))
        pools = ("master", POOL, "chunk_counts") if self.rule.is_adam else ("master",)
        return self.model_info.splits | dict.fromkeys(pools, by_line)

    def _places_of_lines(self, active: Array) -> tuple[Any, int]:
        plan = self.plan
        unsharded, capacity = Selection.from_mask(plan.layout, active, plan.unsharded_capacity), plan.capacity(0)
        assert capacity is not None

        def of_shard(index: Array) -> Array:
            lines = plan.shard.unsharded(plan.shard.selection(active, capacity, index).lines(), index)
            return jnp.where(lines.owned, unsharded.starts[lines.chunk] + lines.column, unsharded.capacity)

        return jax.vmap(of_shard)(jnp.arange(self.model_info.axis.size)).ravel(), unsharded.capacity
