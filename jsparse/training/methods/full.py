"""Training whole parameters."""

from typing import Any

from jax import Array

from jsparse.optim.factory import OptimizerFactory
from jsparse.training.methods.base import Gradient, Method
from jsparse.training.objective import Objective
from jsparse.training.state import TrainState, Weights


class FullMethod(Method):
    """Every parameter that is not frozen trains whole. A gradient's `extra` holds more arguments for the optimizer."""

    takes_stacks = True

    def __init__(self, config: Any, objective: Objective, optimizer: OptimizerFactory) -> None:
        super().__init__(config, objective, optimizer)
        self.storage = self.model_info.storage()

    def describe(self) -> str:
        return "dense"

    def init(self, state: TrainState) -> TrainState:
        return state._replace(opt_state=self.optimizer.at(0, self.matrices).init(self.trained(state.params)))

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        (loss, aux), grads = self.dense_gradient(state, batch)
        return Gradient(loss, aux, grads, self.squared_norms(grads)[1], extra={})

    def update(self, state: TrainState, gradient: Gradient, learning_rate: Array, skip: Array) -> TrainState:
        updates, opt_state = self.updates(state, gradient, learning_rate, skip)
        return state.added(updates)._replace(opt_state=opt_state)

    def updates(self, state: TrainState, gradient: Gradient, learning_rate: Array, skip: Array) -> tuple[Weights, Any]:
        """Return what `update` adds to the parameters, and the optimizer's next state."""
        optimizer, params = self.optimizer.at(learning_rate, self.matrices), self.trained(state.params)
        updates, opt_state = optimizer.update(gradient.grads, state.opt_state, params, skip=skip, **gradient.extra)
        return self.without_idle_experts(updates, gradient.grads), opt_state

    def why_not_fsdp(self) -> str | None:
        if self.optimizer.custom is not None:
            return "would show an optax `optimizer` only a replica's rows"
        if not self.optimizer.is_adam:
            name = self.optimizer.config.optimizer
            return f"cannot serve dense training with `optimizer` {name}, which needs whole matrices"
        return None


METHOD = FullMethod
