"""Training chunks with compact state: only the active ones have master weights and optimizer state."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse.chunks.layout import ChunkLayout, Compact, Selection
from jsparse.chunks.pool import read_pool, write_pool
from jsparse.config.methods import Chunks
from jsparse.optim.adam import ChunkedAdamState
from jsparse.optim.factory import OptimizerFactory
from jsparse.optim.muon import Matrix
from jsparse.optim.rounding import round_stochastically
from jsparse.parallel.chunks import Places
from jsparse.training.methods.base import RAMP_STEPS
from jsparse.training.methods.chunks import ChunkMethod, ChunkState
from jsparse.training.objective import Objective
from jsparse.training.state import TrainState, Weights

POOL = "pool"
"""The name under which a pool's moments lie beside those of the dense parameters."""


class CompactChunkMethod(ChunkMethod):
    """The masters lie in a pool like the gradient's. Every step writes them to the weights that the model reads."""

    smaller_state = "a lower `active_fraction`"

    def __init__(self, config: Chunks, objective: Objective, optimizer: OptimizerFactory) -> None:
        super().__init__(config, objective, optimizer)
        layout, capacity = self.plan.layout, self.plan.unsharded_capacity
        frozen = () if config.train_embeddings else self.model_info.roles.embeddings
        self.storage = self.model_info.storage(frozen=frozen, partial=layout.names)
        self.pool_optimizer = ByLine(optimizer) if optimizer.is_adam else ByChunk(optimizer, layout, capacity)

    def describe(self) -> str:
        frozen = "" if self.config.train_embeddings else ", embeddings frozen"
        return f"{super().describe()}, compact state{frozen}"

    def init(self, state: TrainState) -> TrainState:
        master = jnp.zeros((self.plan.unsharded_capacity, self.config.chunk_size), jnp.float32)
        opt_state = self.pool_optimizer.init(self.trained(state.params), master)
        rested = jnp.ones(self.n_chunks, jnp.int32)  # The pool starts with no chunk in it.
        return state._replace(opt_state=opt_state, method_state=ChunkState(self.plan.selector.init(), rested, master))

    def update_weights(
        self, state: TrainState, grads: Any, selection: Selection | None, learning_rate: Array, skip: Array
    ) -> TrainState:
        assert selection is not None
        params = Compact(self.trained(state.params), state.method_state.master)
        updates, opt_state = self.pool_optimizer.update(grads, state.opt_state, params, selection, learning_rate, skip)
        master = params.pool + updates.pool
        written = write_pool(state.params, master, selection, self.optimizer.implementation)
        return _replaced(state, written, opt_state, master).added(updates.dense)

    def hand_over(self, state: TrainState, active: Array) -> TrainState:
        """Chunks that stay keep their masters, and newcomers get theirs from the weights."""
        _, rested, master = state.method_state
        shard, capacity, implementation = self.plan.shard, len(master), self.optimizer.implementation
        old, new = (shard.selection(mask, capacity) for mask in (rested == 0, active))

        # To the nearest bfloat16, a chunk would lose every update under half a unit in the last place, each time.
        settled, lines = master, old.lines()
        if all(state.params[layer.weight].dtype == jnp.bfloat16 for layer in old.layout.layers):
            keys = jax.vmap(functools.partial(jax.random.fold_in, state.step_keys().rounding))(shard.numbers_of(lines))
            leaves = ~new.active[lines.chunk] & ~old.bias_lines()
            settled = jnp.where(leaves[:, None], jax.vmap(round_stochastically)(master, keys), master)
        written = write_pool(state.params, settled, old, implementation)

        lines = new.lines()
        source = jnp.where(lines.owned & old.active[lines.chunk], old.starts[lines.chunk] + lines.column, capacity)
        pools = [master, *self.pool_optimizer.pools(state.opt_state)]
        for i in range(len(pools)):
            # A pool cannot move in place. Without the barrier XLA holds their copies and `settled` all at once.
            written, pools = jax.lax.optimization_barrier((written, pools))
            pools[i] = jnp.take(pools[i], source, axis=0, mode="fill", fill_value=0)
        master = read_pool(written, pools[0], new, ~old.active, implementation)
        opt_state = self.pool_optimizer.moved(state.opt_state, pools[1:], master, new)
        return _replaced(state, written, opt_state, master)

    def state_splits(self, state: TrainState) -> Mapping[str, Any]:
        """Unsharded, the pools hold the active chunks in the order of their ids."""
        by_line = Places(lambda: self._places_of_lines(state.method_state.rested == 0))
        pools = ("master", POOL, "chunk_counts") if self.optimizer.is_adam else ("master",)
        return self.model_info.splits | dict.fromkeys(pools, by_line)

    def _places_of_lines(self, active: Array) -> tuple[Any, int]:
        plan = self.plan
        unsharded, capacity = Selection.from_mask(plan.layout, active, plan.unsharded_capacity), plan.capacity(0)
        assert capacity is not None

        def of_shard(index: Array) -> Array:
            lines = plan.shard.unsharded(plan.shard.selection(active, capacity, index).lines(), index)
            return jnp.where(lines.owned, unsharded.starts[lines.chunk] + lines.column, unsharded.capacity)

        return jax.vmap(of_shard)(jnp.arange(self.model_info.axis.size)).ravel(), unsharded.capacity


def _replaced(state: TrainState, written: Weights, opt_state: Any, master: Array) -> TrainState:
    method_state = state.method_state._replace(master=master)
    return state._replace(params=state.params | written, opt_state=opt_state, method_state=method_state)


class ByLine:
    """Adam is elementwise, so to it the pool is one more leaf, whose chunks are its lines. They keep their moments.

    `pools` gives the arrays of a state that move with their lines at a new selection, and `moved` takes them back.
    """

    def __init__(self, optimizer: OptimizerFactory) -> None:
        self.optimizer = optimizer

    def init(self, dense: Weights, master: Array) -> ChunkedAdamState:
        return self.optimizer.at(0, {}, chunked=[POOL]).init(dense | {POOL: master})

    def update(
        self, grads: Compact, state: Any, params: Compact, selection: Selection, learning_rate: Array, skip: Array
    ) -> tuple[Compact, ChunkedAdamState]:
        # A multiplication, since XLA would take a pool of zeros here for the gradient's, and keep it through the step.
        decaying = params.dense | {POOL: params.pool * ~selection.bias_lines()[:, None]}
        owned = {POOL: jnp.arange(selection.capacity) < selection.starts[-1]}
        adam = self.optimizer.at(learning_rate, {}, chunked=[POOL])
        updates, state = adam.update(grads.dense | {POOL: grads.pool}, state, decaying, active=owned, skip=skip)
        pool = jnp.minimum(state.chunk_counts / RAMP_STEPS, 1)[:, None] * updates.pop(POOL)
        return Compact(updates, pool), state

    def pools(self, state: Any) -> list[Array]:
        return [state.mu[POOL], state.nu[POOL], state.chunk_counts]

    def moved(self, state: Any, pools: Sequence[Array], master: Array, selection: Selection) -> ChunkedAdamState:
        mu, nu, counts = pools
        return ChunkedAdamState(state.count, counts, state.mu | {POOL: mu}, state.nu | {POOL: nu})


class SlotState(NamedTuple):
    count: Array  # type: ignore[assignment]
    slots: Any
    others: Any


class ByChunk:
    """Any other optimizer sees each chunk as a matrix, and starts afresh at every selection.

    Chunks of one width lie in the slots of one leaf, which has room for as many as the pool could hold.
    """

    def __init__(self, optimizer: OptimizerFactory, layout: ChunkLayout, capacity: int) -> None:
        self.optimizer, self.layout = optimizer, layout
        widths = layout.per_chunk([layer.in_features for layer in layout.layers])
        self.kinds = {}
        for width, lines in sorted(set(zip(widths.tolist(), layout.lines.tolist(), strict=True))):
            members = (widths == width) & (layout.lines == lines)
            self.kinds[f"{POOL}_{width}_{lines}"] = width, lines, members, min(int(members.sum()), capacity // lines)

    def init(self, dense: Weights, master: Array) -> SlotState:
        nothing = Selection.from_mask(self.layout, np.zeros(self.layout.n_chunks, bool), len(master))
        slots = self._slots(master, self._lines(nothing))
        return SlotState(jnp.int32(0), self._optimizer_at(0, slots).init(slots), self.optimizer.at(0, {}).init(dense))

    def update(
        self, grads: Compact, state: Any, params: Compact, selection: Selection, learning_rate: Array, skip: Array
    ) -> tuple[Compact, SlotState]:
        lines = self._lines(selection)
        slots, masters = self._slots(grads.pool, lines), self._slots(params.pool, lines)
        updates, slot_state = self._optimizer_at(learning_rate, slots).update(slots, state.slots, masters, skip=skip)
        dense, others = self.optimizer.at(learning_rate, {}).update(grads.dense, state.others, params.dense, skip=skip)
        pool = jnp.full_like(params.pool, -0.0)
        for kind, places in lines.items():
            rows = jnp.column_stack([updates[name] for name in (f"{kind}.weight", f"{kind}.bias") if name in updates])
            pool = pool.at[places].set(rows.reshape(len(places), self.layout.chunk_size, -1).mT, mode="drop")
        pool *= jnp.minimum(slot_state.count / RAMP_STEPS, 1)
        return Compact(dense, pool), SlotState(state.count + ~skip, slot_state, others)

    def pools(self, state: Any) -> list[Array]:
        return []

    def moved(self, state: Any, pools: Sequence[Array], master: Array, selection: Selection) -> SlotState:
        slots = self._slots(master, self._lines(selection))
        return state._replace(slots=self._optimizer_at(0, slots).init(slots))

    def _optimizer_at(self, learning_rate: Any, slots: Weights) -> optax.GradientTransformationExtraArgs:
        matrices = {name: Matrix() for name, leaf in slots.items() if leaf.ndim == 2}
        return self.optimizer.at(learning_rate, matrices, chunk_size=self.layout.chunk_size, chunked=list(slots))

    def _lines(self, selection: Selection) -> dict[str, Array]:
        """Find where the chunks of each kind lie in the pool, `[slots, lines]`. An empty slot points past the end."""
        starts, places = selection.starts.at[-1].set(selection.capacity), {}
        for kind, (_, lines, members, room) in self.kinds.items():
            (ids,) = jnp.nonzero(selection.active & members, size=room, fill_value=self.layout.n_chunks)
            places[kind] = starts[ids][:, None] + jnp.arange(lines)
        return places

    def _slots(self, pool: Array, places: dict[str, Array]) -> Weights:
        slots: Weights = {}
        for kind, (width, lines, _, _) in self.kinds.items():
            rows = jnp.take(pool, places[kind], axis=0, mode="fill", fill_value=0).mT.reshape(-1, lines)
            slots |= {f"{kind}.weight": rows[:, :width]} | ({f"{kind}.bias": rows[:, width]} if lines > width else {})
        return slots
