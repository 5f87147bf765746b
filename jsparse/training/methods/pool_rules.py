"""The two ways in which an update rule meets a pool of master weights.

`pools` gives the arrays of a state that move with their lines at a new selection, and `moved` takes them back.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse.chunks.layout import ChunkLayout, Compact, Selection
from jsparse.optim.adam import ChunkedAdamState
from jsparse.optim.factory import OptimizerFactory
from jsparse.optim.muon import Matrix
from jsparse.training.methods.base import RAMP_STEPS
from jsparse.training.state import Weights

POOL = "pool"
"""The name under which a pool's moments lie beside those of the dense parameters."""


class ByLine:
    """Adam is elementwise, so to it the pool is one more leaf, whose chunks are its lines. They keep their moments."""

    def __init__(self, rule: OptimizerFactory) -> None:
        self.rule = rule

    def init(self, dense: Weights, master: Array) -> ChunkedAdamState:
        return self.rule.at(0, {}, chunked=[POOL]).init(dense | {POOL: master})

    def update(
        self, grads: Compact, state: Any, params: Compact, selection: Selection, rate: Array, skip: Array
    ) -> tuple[Compact, ChunkedAdamState]:
        # A product, since XLA would take a pool of zeros here for the gradient's, and keep it through the step.
        decaying = params.dense | {POOL: params.pool * ~selection.bias_lines()[:, None]}
        owned = {POOL: jnp.arange(selection.capacity) < selection.starts[-1]}
        adam = self.rule.at(rate, {}, chunked=[POOL])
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
    """Any other rule sees each chunk as a matrix, and starts afresh at every selection.

    Chunks of one width lie in the slots of one leaf, which has room for as many as the pool could hold.
    """

    def __init__(self, rule: OptimizerFactory, layout: ChunkLayout, capacity: int) -> None:
        self.rule, self.layout = rule, layout
        widths = layout.per_chunk([layer.in_features for layer in layout.layers])
        self.kinds = {}
        for width, lines in sorted(set(zip(widths.tolist(), layout.lines.tolist(), strict=True))):
            members = (widths == width) & (layout.lines == lines)
            self.kinds[f"{POOL}_{width}_{lines}"] = width, lines, members, min(int(members.sum()), capacity // lines)

    def init(self, dense: Weights, master: Array) -> SlotState:
        nothing = Selection.from_mask(self.layout, np.zeros(self.layout.n_chunks, bool), len(master))
        slots = self._slots(master, self._lines(nothing))
        return SlotState(jnp.int32(0), self._rule(0, slots).init(slots), self.rule.at(0, {}).init(dense))

    def update(
        self, grads: Compact, state: Any, params: Compact, selection: Selection, rate: Array, skip: Array
    ) -> tuple[Compact, SlotState]:
        lines = self._lines(selection)
        slots, masters = self._slots(grads.pool, lines), self._slots(params.pool, lines)
        updates, slot_state = self._rule(rate, slots).update(slots, state.slots, masters, skip=skip)
        dense, others = self.rule.at(rate, {}).update(grads.dense, state.others, params.dense, skip=skip)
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
        return state._replace(slots=self._rule(0, slots).init(slots))

    def _rule(self, rate: Any, slots: Weights) -> optax.GradientTransformationExtraArgs:
        matrices = {name: Matrix() for name, leaf in slots.items() if leaf.ndim == 2}
        return self.rule.at(rate, matrices, chunk_size=self.layout.chunk_size, chunked=list(slots))

    def _lines(self, selection: Selection) -> dict[str, Array]:
        """For each kind, `[slots, lines]`: where its chunks lie in the pool. An empty slot points past the end."""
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
