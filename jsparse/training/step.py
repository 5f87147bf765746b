"""The train step: a pure function of the state and a batch, as one device runs it."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jsparse.optim.schedules import Schedule
from jsparse.training.methods.base import Method
from jsparse.training.state import TrainState

FRESH_FACTOR = 4
"""Parameters that must be learnt from nothing get this many times the learning rate."""


class Metrics(NamedTuple):
    loss: Array
    targets: Array
    """The number of tokens that `loss` is the mean of. A step without any changes nothing."""
    grad_norm: Array
    lr: Array
    skipped: Array
    """Whether the loss or the gradient was not finite, so that the step changed nothing."""
    active: Array
    """bool `[chunks]`; empty where there are none."""
    task: dict[str, Array]
    """The task's own metrics, as means over the targets."""


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """`step(state, batch, schedule=..., variant=...)`. `move` must run before each step at which the method moves."""

    method: Method
    clip: float

    def scan(
        self, state: TrainState, batches: Any, count: Array, schedule: Schedule, *, variant: int | None
    ) -> tuple[TrainState, Metrics]:
        """Take a step on each of the first `count` of `batches` `[steps, rows, ...]`, and stack the metrics.

        The others are computed and dropped, since a loop of unknown length would wait for the host at every turn.
        """
        step, length = functools.partial(self, schedule=schedule, variant=variant), len(jax.tree.leaves(batches)[0])
        if length == 1:
            state, metrics = step(state, _first(batches))
            return state, jax.tree.map(lambda x: x[None], metrics)
        return jax.lax.scan(lambda state, turn: step(state, *turn), state, (batches, jnp.arange(length) >= count))

    def __call__(
        self, state: TrainState, batch: Any, dropped: ArrayLike = False, *, schedule: Schedule, variant: int | None
    ) -> tuple[TrainState, Metrics]:
        gradient = self.method.gradient(state, batch, variant)
        norm = jnp.sqrt(gradient.squared_norm)
        targets = self.method.objective.count_targets(batch)
        broken = ~(jnp.isfinite(gradient.loss) & jnp.isfinite(norm))
        skip = broken | dropped | (targets == 0)
        if self.clip:
            gradient = self.method.scaled(gradient, self.clip / jnp.maximum(norm, self.clip))

        learning_rate = schedule(state.opt_state.count)
        active = jnp.ones(0, bool) if gradient.active is None else gradient.active
        metrics = Metrics(gradient.loss, targets, norm, learning_rate, broken, active, gradient.aux.metrics)
        before, state = state.params, self.method.update(state, gradient, learning_rate, skip)
        fresh = sorted(self.method.model_info.roles.always_trained)
        state = state.added({name: (FRESH_FACTOR - 1) * (state.params[name] - before[name]) for name in fresh})
        changes = gradient.aux.changes
        state = state.added({name: _like(state.params[name], jnp.where(skip, 0, changes[name])) for name in changes})
        return state._replace(step=state.step + jnp.logical_not(dropped)), metrics

    def move(self, state: TrainState, batches: Any) -> TrainState:
        return self.method.move(state, _first(batches))


def _first(batches: Any) -> Any:
    return jax.tree.map(lambda part: part[0], batches)


def _like(variable: Array, change: Array) -> Array:
    return (change if jnp.issubdtype(variable.dtype, jnp.inexact) else jnp.round(change)).astype(variable.dtype)
