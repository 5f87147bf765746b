"""Training the chunks of rows that a policy picks, with optimizer state for all of them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jsparse.chunks.layout import ChunkLayout, Selection
from jsparse.chunks.pool import add_pool
from jsparse.chunks.selection import Selector, as_policy
from jsparse.config.methods import HELD_STEPS, Chunks
from jsparse.layers.chunks import chunk_layout, project_gradients, sparse_value_and_grad
from jsparse.optim.adam import count_slices
from jsparse.optim.factory import OptimizerFactory
from jsparse.optim.muon import Matrix
from jsparse.optim.schedules import active_fraction
from jsparse.parallel.chunks import Places, ShardChunks
from jsparse.training.methods.base import Gradient, Method
from jsparse.training.objective import Bind, Loss, Objective
from jsparse.training.placement import device_bytes
from jsparse.training.state import TrainState, Weights

PROBE_RANK = 16
"""With this many directions, a squared norm's standard error is at most 35%, far below the sampling noise."""


class ChunkState(NamedTuple):
    scores: Array
    """`[chunks]`: the running mean of each chunk's gradient norm."""
    rested: Array
    """int32 `[chunks]`: selections since each chunk was active, so 0 for the active. Empty if every step selects."""
    master: Array | None = None
    """With compact state, the pool of the active chunks' float32 weights."""


class ChunkPlan:
    """Knows a run's budget at every step, the steps at which it selects, and the sizes of its pools.

    A pool's size is static, so a run compiles up to three steps: dense, one for the anneal, and one for the rest.

    Compact state is a pool too, so it has one size for the whole run: that of the first step.
    """

    def __init__(self, layout: ChunkLayout, config: Chunks, shard: ShardChunks) -> None:
        self.layout, self.config, self.shard = layout, config, shard
        self.policy, self.compact = as_policy(config.policy), config.optimizer_state == "compact"
        self.selector = Selector(layout, self.policy, config.budget)
        must_hold = self.compact or self.policy.probe == "projected"
        self.interval = config.reselect_interval or (HELD_STEPS if must_hold else 1)
        self.holds = must_hold or self.interval > 1
        """Whether the selection is part of the state and made between steps, and not made anew inside each."""

        # From the last step of the warm-up to the first after the anneal.
        self._allowances = self.selector.allowance(
            self.fraction(config.warmup_steps + np.arange(-1, config.anneal_steps + 1))
        )
        self._everything = int(self.selector.allowance(1))
        first_sparse = self._allowances[np.argmax(self._allowances < self._everything)]
        self._first_capacity, self._anneal_capacity, self._final_capacity = map(
            self._worst_case, (self._allowance(0), first_sparse, self._allowances[-1])
        )

    @property
    def steady_from(self) -> int:
        """The first step whose selection was made after the anneal."""
        return self.config.warmup_steps + -(-self.config.anneal_steps // self.interval) * self.interval

    @property
    def unsharded_capacity(self) -> int:
        """The number of lines in compact state's pools when they are not sharded."""
        return self.selector.capacity(self._allowance(0))

    def fraction(self, step: np.typing.ArrayLike) -> np.ndarray:
        config = self.config
        return active_fraction(
            step, target=config.active_fraction, warmup=config.warmup_steps, anneal=config.anneal_steps
        )

    def selected_at(self, step: int) -> int:
        """Return the step whose selection `step` uses."""
        return 0 if step < self.config.warmup_steps else step - (step - self.config.warmup_steps) % self.interval

    def reselects(self, step: int) -> bool:
        """Whether a selection that is held is made before `step`."""
        return self.holds and self.selected_at(step) == step and self.capacity(step) is not None

    def capacity(self, step: int) -> int | None:
        """Count the lines in each shard's pool at `step`. It is `None` for the dense step."""
        if self.compact:
            return self._first_capacity
        allowance = self._allowance(self.selected_at(step))
        if allowance == self._everything:
            return None
        return self._final_capacity if allowance == self._allowances[-1] else self._anneal_capacity

    def allowance(self, step: Array) -> Array:
        """Return the budget of a selection at `step`, on the device."""
        return jnp.take(self._allowances, jnp.maximum(step - self.config.warmup_steps + 1, 0), mode="clip")

    def _allowance(self, step: int) -> int:
        return int(self._allowances[min(max(step - self.config.warmup_steps + 1, 0), len(self._allowances) - 1)])

    def _worst_case(self, allowance: int) -> int:
        lines = np.zeros((len(self.shard.ids), self.layout.n_chunks), np.int64)
        np.put_along_axis(lines, self.shard.ids, self.shard.local.lines[None], axis=1)
        return max(self.selector.capacity(int(allowance), of_shard) for of_shard in lines)


class ChunkMethod(Method):
    """Every weight has a float32 master and optimizer state, which an inactive chunk keeps.

    A step's variant is the size of its pool in lines, or `None` if every chunk is active.
    """

    config: Chunks

    def __init__(self, config: Chunks, objective: Objective, optimizer: OptimizerFactory) -> None:
        super().__init__(config, objective, optimizer)
        self.require_block_layers()
        info = self.model_info
        objective.task.check_chunk_size(config.chunk_size, info.axis.size)
        if not optimizer.is_adam and info.axis.size > 1:
            raise ValueError(
                "with `tensor_parallel`, chunks train with Adam only; give `optimizer` adam, or `method` window"
            )
        self.chunk_layout = layout = chunk_layout(info.model, config.chunk_size)
        self.plan = ChunkPlan(layout, config, ShardChunks(layout, info.splits, info.axis))
        self.storage, self.interval, self.steady_from = info.storage(), self.plan.interval, self.plan.steady_from
        self.matrices = {layer.weight: Matrix() for layer in layout.layers}

    def notes(self, steps: int) -> Iterator[str]:
        """Other trainers mean the learning rate's warm-up by `warmup_steps`, and so may the user."""
        dense, other = self.config.warmup_steps, "`warmup_ratio` sets the learning rate's warm-up"
        if dense >= steps:
            yield f"every step is dense, as `warmup_steps` is {dense:,}; {other}"
        elif dense and self.config.optimizer_state == "compact":
            yield f"`warmup_steps` {dense:,} are dense, so the state holds every chunk; {other}"

    def describe(self) -> str:
        if self.plan.selector.allowance(self.config.active_fraction) == 1:
            return f"1 chunk of {self.n_chunks:,} active, {1 / self.n_chunks:.1%}"
        return f"{100 * self.config.active_fraction:.3g}% of the {self.config.budget} active"

    def init(self, state: TrainState) -> TrainState:
        rested = jnp.zeros(self.n_chunks if self.plan.holds else 0, jnp.int32)  # All are active until a selection.
        opt_state = self._optimizer_at(0).init(self.trained(state.params))
        return state._replace(opt_state=opt_state, method_state=ChunkState(self.plan.selector.init(), rested))

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        """`extra` holds the choice, this shard's part of it (`None` in a dense step), and each chunk's squared norm."""
        if variant is None:
            (loss, aux), grads = self.dense_gradient(state, batch)
            chunks, total = self._dense_norms(grads)
            active = jnp.ones(self.n_chunks, bool)
            return Gradient(loss, aux, grads, total, active, (active, None, chunks))
        active = state.method_state.rested == 0 if self.plan.holds else self._choose(state, batch)
        shard, implementation = self.plan.shard, self.optimizer.implementation
        selection = shard.selection(active, variant)

        def differentiate(loss: Loss, bind: Bind, weights: Weights, part: Any) -> Any:
            value, grads = sparse_value_and_grad(
                loss, has_aux=True, sparse_dx=self.config.sparse_dx, implementation=implementation
            )(bind(weights), selection)
            return value, grads._replace(dense=self.unfrozen(grads.dense))

        (loss, aux), grads = self.objective.summed(differentiate, state, batch)
        local = selection.squared_norms(grads.pool, lines=shard.counted_lines())
        chunks, total = self.squared_norms(grads.dense, shard.spread(local))
        return Gradient(loss, aux, grads, total, active, (active, selection, chunks))

    def update(self, state: TrainState, gradient: Gradient, learning_rate: Array, skip: Array) -> TrainState:
        active, selection, squared_norms = gradient.extra
        state = self.update_weights(state, gradient.grads, selection, learning_rate, skip)
        scores = self.plan.selector.observe(state.method_state.scores, squared_norms, active & ~skip)
        return state._replace(method_state=state.method_state._replace(scores=scores))

    def update_weights(
        self, state: TrainState, grads: Any, selection: Selection | None, learning_rate: Array, skip: Array
    ) -> TrainState:
        optimizer, params = self._optimizer_at(learning_rate), self.trained(state.params)
        updates, opt_state = optimizer.update(grads, state.opt_state, params, active=selection, skip=skip)
        if selection is None:
            return state.added(updates)._replace(opt_state=opt_state)
        arrays = [state.params, state.compute_params] if state.compute_params else [state.params]
        params, *copies = add_pool(arrays, updates.pool, selection, self.optimizer.implementation)
        state = state.added(updates.dense)
        return state._replace(
            params=state.params | params, compute_params=state.compute_params | dict(*copies), opt_state=opt_state
        )

    def move(self, state: TrainState, batch: Any) -> TrainState:
        """Choose the chunks that the next steps hold."""
        active = self._choose(state, batch)
        state = self.hand_over(state, active)
        rested = jnp.where(active, 0, state.method_state.rested + 1)
        return state._replace(method_state=state.method_state._replace(rested=rested))

    def hand_over(self, state: TrainState, active: Array) -> TrainState:
        """Make `state` ready for the choice `active`, bool `[chunks]`."""
        return state

    def moves(self, step: int) -> bool:
        return self.plan.reselects(step)

    def variant(self, step: int) -> int | None:
        return self.plan.capacity(step)

    def share(self, active: np.ndarray) -> float:
        """The share is in the unit of the budget."""
        return float(np.average(active, weights=self.plan.selector.costs))

    def state_splits(self, state: TrainState) -> Mapping[str, Any]:
        return {**self.model_info.splits, "chunk_counts": Places(self._places_of_counts)}

    def gradient_bytes(self, placed: TrainState, micro_batches: int) -> int:
        dense = super().gradient_bytes(placed, micro_batches) if self.variant(0) is None else 0
        return dense + device_bytes(placed.method_state.master)

    def scores(self, state: TrainState, batch: Any) -> Array:
        """Return the gradient norms `[chunks]` that the policy goes by."""
        probe, keys, shard = self.plan.policy.probe, state.step_keys(), self.plan.shard
        if probe is None:
            return state.method_state.scores
        if probe == "exact":
            squares = self._dense_norms(self.dense_gradient(state, batch)[1])[0]
        else:
            directions = shard.directions(keys.probe, PROBE_RANK)

            def project(loss: Loss, bind: Bind, weights: Weights, part: Any) -> list[Array]:
                return project_gradients(lambda model: loss(model)[0], bind(weights), shard.local, directions)

            squares = shard.squared_norms_from(self.objective.summed(project, state, batch))
        return jnp.sqrt(jnp.where(jnp.isfinite(squares), squares, 0))

    def _choose(self, state: TrainState, batch: Any) -> Array:
        plan, scores = self.plan, self.scores(state, batch)
        rested = state.method_state.rested if plan.holds else 0
        return plan.selector.choose(scores, state.step_keys().choice, plan.allowance(state.step), rested)

    def _optimizer_at(self, learning_rate: Any) -> optax.GradientTransformationExtraArgs:
        layout = self.plan.layout
        return self.optimizer.at(learning_rate, self.matrices, chunk_size=layout.chunk_size, chunked=layout.names)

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


METHOD = ChunkMethod
