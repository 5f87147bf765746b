"""Training LoRA's adapters in place of the linear layers."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jsparse.config.training import Sparsity
from jsparse.layers.lora import ADAPTERS, LoRALinear
from jsparse.ops.input_squares import InputMeter, squares_sink
from jsparse.optim.factory import OptimizerFactory
from jsparse.training.input_scaling import InputScaling
from jsparse.training.methods.base import Gradient, Method
from jsparse.training.objective import Bind, Loss, Objective
from jsparse.training.state import TrainState, Weights


class LoRAMethod(Method):
    smaller_state = "a lower `lora`"

    def __init__(self, objective: Objective, rule: OptimizerFactory, config: Sparsity) -> None:
        shapes = objective.model_info.shapes
        adapters = {name for name in shapes if name.endswith(ADAPTERS)}
        weights = {f"{name.rpartition('.')[0]}.weight" for name in adapters}
        frozen = weights if config.train_embeddings else shapes.keys() - adapters
        super().__init__(objective, rule, objective.model_info.storage(frozen=frozen))
        self._share = sum(shapes[name].size for name in adapters) / sum(shapes[name].size for name in weights)
        first = {n: shapes[n].shape[1] for n in sorted(adapters) if n.endswith(ADAPTERS[0]) and rule.scales_by_inputs}
        self.scaling = InputScaling(first, self.model_info.splits, self.model_info.axis)
        self.matrices = self.scaling.placed(self.matrices)

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        def differentiate(loss: Loss, bind: Bind, weights: Weights, part: Any) -> Any:
            def metered_loss(some: Weights, sinks: Weights) -> Any:
                model, real = bind(weights | some), self.objective.task.real_tokens(part)
                for path, layer in list(nnx.iter_modules(model)):
                    if isinstance(layer, LoRALinear) and sinks:
                        layer.tap = nnx.data(InputMeter(sinks[".".join(map(str, (*path, ADAPTERS[0])))], real))
                return loss(model)

            sinks = {name: squares_sink(weights[name], weights[name].shape[1]) for name in self.scaling.columns}
            both = jax.value_and_grad(metered_loss, (0, 1), has_aux=True)
            value, (grads, squares) = both(self.unfrozen(weights), self.model_info.axis.vary(sinks))
            return value, grads, self.scaling.vector(squares)

        key = state.step_keys().dropout
        (loss, changes), grads, squares = self.objective.summed(differentiate, state.weights, batch, key)
        return Gradient(loss, changes, grads, self.squared_norms(grads)[1], jnp.ones(0, bool), None, squares)

    def share(self, active: np.ndarray) -> float:
        return self._share
