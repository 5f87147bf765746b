"""Training whole parameters, and the interface of the methods that train parts of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.optim.factory import OptimizerFactory
from jsparse.training.objective import Bind, Loss, Objective
from jsparse.training.state import Storage, TrainState, Weights

RAMP_STEPS = 5
"""A rule's first step moves every weight by the whole rate, so weights that start afresh take their rate in parts."""


class Gradient(NamedTuple):
    loss: Array
    changes: Weights
    """Of the model's variables."""
    grads: Any
    """In the form that the method's `step` takes."""
    squared_norm: Array
    """Over all shards, with every parameter counted once."""
    active: Array
    """bool `[chunks]`; empty where there are none."""
    extra: Any = None
    """What else the method's `step` needs."""
    input_squares: Array | None = None
    """The vector of an `InputScaling`."""

    @property
    def for_rule(self) -> dict[str, Array]:
        """The further arguments of the rule's `update`."""
        scaled = self.input_squares is not None and self.input_squares.size
        return {"input_squares": self.input_squares} if scaled else {}  # type: ignore[dict-item]


class Method:
    """Every parameter that is not frozen trains whole: all of them, or LoRA's adapters.

    `init` makes the method's part of the state, `gradient` and `step` take a step, and `move` runs between two steps
    where `moves` says so. The first speaks of the unsharded state, and the others of one device's.
    """

    interval, steady_from = 1, 0
    """From `steady_from` on, every `interval` steps run the same programs."""
    inputs_kept = 1.0
    """The share of a linear layer's input that is kept for the backward pass."""
    moves_reset_state = False
    smaller_state = "`optimizer_state` compact"
    """What to give if the state does not fit."""

    def __init__(self, objective: Objective, rule: OptimizerFactory, storage: Storage) -> None:
        self.objective, self.model_info, self.rule, self.storage = objective, objective.model_info, rule, storage
        self.matrices = self.model_info.matrices(self.model_info.splits)

    def will_shrink(self, step: int) -> bool:
        """Whether the model loses weights after this many steps."""
        return False

    def init(self, state: TrainState) -> TrainState:
        """`state` has its weights and its key."""
        return state._replace(opt_state=self.rule.at(0, self.matrices).init(self.trained(state.params)))

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        (loss, changes), grads = self.dense_gradient(state, batch)
        return Gradient(loss, changes, grads, self.squared_norms(grads)[1], jnp.ones(0, bool))

    def step(self, state: TrainState, gradient: Gradient, rate: Array, skip: Array) -> TrainState:
        """Where `skip` is true, nothing changes."""
        updates, opt_state = self.rule_updates(state, gradient, rate, skip)
        return state.added(updates)._replace(opt_state=opt_state)

    def rule_updates(self, state: TrainState, gradient: Gradient, rate: Array, skip: Array) -> tuple[Weights, Any]:
        """What `step` adds to the parameters, and the rule's next state."""
        rule = self.rule.at(rate, self.matrices)
        return rule.update(gradient.grads, state.opt_state, self.trained(state.params), skip=skip, **gradient.for_rule)

    def move(self, state: TrainState, batch: Any) -> TrainState:
        """Change what trains, before the step on `batch`."""
        return state

    def on_host(self, state: TrainState) -> TrainState:
        """Finish a first state, or a move, with what no compiled program can do. `state` is on the mesh."""
        return state

    def moves(self, step: int) -> bool:
        return False

    def variant(self, step: int) -> int | None:
        """Steps of one variant share a compiled program."""
        return None

    def reschedule(self, steps: int) -> None:
        """Hear the run's length."""

    def share(self, active: np.ndarray) -> float:
        """The weights that trained in a step, over those of the linear layers."""
        return 1.0

    def state_splits(self, state: TrainState) -> Mapping[str, Any]:
        """How the leaves of `opt_state` and `master` are cut, by the last key of their path."""
        return self.model_info.splits

    def trained(self, leaves: Weights) -> Weights:
        return {name: leaves[name] for name in self.storage.trained}

    def unfrozen(self, leaves: Weights) -> Weights:
        """What is dropped from a gradient here is never computed."""
        return {name: leaf for name, leaf in leaves.items() if name not in self.storage.frozen}

    def dense_gradient(self, state: TrainState, batch: Any) -> tuple[tuple[Array, Weights], Weights]:
        def differentiate(loss: Loss, bind: Bind, weights: Weights, part: Any) -> Any:
            return jax.value_and_grad(lambda some: loss(bind(weights | some)), has_aux=True)(self.unfrozen(weights))

        return self.objective.summed(differentiate, state.weights, batch, state.step_keys().dropout)

    def squared_norms(self, dense: Weights, chunks: Array | None = None) -> tuple[Array, Array]:
        """This shard's sums of squares by chunk, summed over the shards; and their total with that of `dense`."""
        splits, chunks = self.model_info.splits, jnp.zeros(0, jnp.float32) if chunks is None else chunks
        fsdp_weights, replicas = self.model_info.fsdp_weights, self.model_info.replicas

        def squares(names: list[str]) -> Array:
            total = _sum_of_squares([dense[name] for name in names if name not in fsdp_weights])
            rows = [dense[name] for name in names if name in fsdp_weights]
            return total + replicas.sum(_sum_of_squares(rows)) if rows else total

        sums = self.model_info.axis.sum(jnp.append(chunks, squares([name for name in dense if name in splits])))
        return sums[:-1], sums[:-1].sum() + sums[-1] + squares([name for name in dense if name not in splits])


def _sum_of_squares(arrays: list[Array]) -> Array:
    """Matrices are reduced to vectors and all vectors together, since each reduction is a kernel launch."""
    arrays = [a.reshape(len(a), -1) if a.ndim > 2 else a for a in arrays]
    vectors = [jnp.square(a).sum(axis=1) if a.ndim == 2 else jnp.square(a).ravel() for a in arrays]
    # Without the barrier XLA turns the sum of a concatenation back into many sums.
    return jax.lax.optimization_barrier(jnp.concatenate(vectors)).sum() if vectors else jnp.float32(0)
