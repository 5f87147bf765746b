"""Training LoRA's adapters in place of the linear layers."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jsparse.config.methods import ALL_LINEAR, LoRA
from jsparse.layers.input_squares import InputMeter, InputScaling, squares_sink
from jsparse.layers.lora import ADAPTERS, LoRALinear, LoRASpec, initial_adapters
from jsparse.layers.spec import LayerSpec
from jsparse.models.lora_targets import lora_spec, places_of, target_of
from jsparse.names import dotted
from jsparse.optim.factory import OptimizerFactory
from jsparse.training.methods.base import Gradient
from jsparse.training.methods.full import FullMethod
from jsparse.training.objective import Bind, Loss, Objective
from jsparse.training.state import TrainState, Weights


class LoRAMethod(FullMethod):
    config: LoRA
    smaller_state = "a lower `lora`"

    def __init__(self, config: LoRA, objective: Objective, optimizer: OptimizerFactory) -> None:
        super().__init__(config, objective, optimizer)
        self.require_block_layers()
        self._check_targets()
        info, shapes = self.model_info, self.model_info.shapes
        adapters = [name for name in shapes if name.endswith(ADAPTERS)]
        self.storage = info.storage(frozen=info.block_layers if config.train_embeddings else shapes.keys() - adapters)
        self._share = sum(map(info.size, adapters)) / sum(map(info.size, info.block_layers))
        scaled = [name for name in adapters if name.endswith("lora_a") and optimizer.scales_by_inputs]
        columns = {name: shapes[name].shape[1] for name in scaled}
        self.scaling = InputScaling(columns, info.splits, info.axis, info.stacks, sorted)
        self.matrices = self.scaling.placed(self.matrices)

    @classmethod
    def adapt_layers(cls, config: LoRA, layers: LayerSpec) -> LayerSpec:
        return dataclasses.replace(layers, lora=lora_spec(config))

    def describe(self) -> str:
        frozen = "" if self.config.train_embeddings else ", embeddings frozen"
        alpha = "" if self.config.scale == 1 else f" and alpha {self.config.lora_alpha:g}"
        targets = f" on {' '.join(self.config.lora_targets)}" if self.config.lora_targets else ""
        return f"LoRA of rank {self.config.lora}{alpha}{targets}{frozen}"

    def initial_weights(self, seed: int) -> Mapping[str, np.ndarray]:
        shapes = self.model_info.stacks.for_each_block(self.model_info.shapes)
        return initial_adapters({name: shapes[name].shape for name in sorted(shapes)}, seed)

    def gradient(self, state: TrainState, batch: Any, variant: int | None) -> Gradient:
        def differentiate(loss: Loss, bind: Bind, weights: Weights, part: Any) -> Any:
            def metered_loss(some: Weights, sinks: Weights) -> Any:
                model, real = bind(weights | some), self.objective.task.real_tokens(part)
                for path, layer in list(nnx.iter_modules(model)):
                    if isinstance(layer, LoRALinear) and sinks:
                        layer.tap = nnx.data(InputMeter(sinks[dotted(*path, "lora_a")], real))
                return loss(model)

            sinks = {name: squares_sink(weights[name], weights[name].shape[-1]) for name in self.scaling.columns}
            both = jax.value_and_grad(metered_loss, (0, 1), has_aux=True)
            value, (grads, squares) = both(self.unfrozen(weights), self.model_info.axis.vary(sinks))
            return value, grads, self.scaling.for_optimizer(squares)

        (loss, aux), grads, squares = self.objective.summed(differentiate, state, batch)
        return Gradient(loss, aux, grads, self.squared_norms(grads)[1], extra=squares)

    def share(self, active: np.ndarray) -> float:
        return self._share

    def why_not_fsdp(self) -> None:
        """Every replica holds the whole adapters, so any optimizer serves."""

    def _check_targets(self) -> None:
        """Refuse a target that names no layer, or that names one block's."""
        info, is_own = self.model_info, self.objective.task.user_built
        layers: dict[str, Any] = {dotted(*path): layer for path, layer in nnx.iter_modules(info.model)}
        layers = {path: layer for path, layer in layers.items() if f"{path}.weight".lstrip(".") in info.block_layers}
        for target in self.config.lora_targets:
            alone = LoRASpec(1, places=frozenset(places_of(target)))
            named = [path for path, layer in layers.items() if alone.adapted_rows(path, layer.row_parts, layer.experts)]
            if target == ALL_LINEAR or (named and (is_own or not re.search(r"\b\d+\.", target))):
                continue
            parts = [(path, part) for path, layer in layers.items() for part in range(-len(layer.row_parts), 0)]
            known = dict.fromkeys(path if is_own else target_of(path, part) for path, part in parts)
            raise ValueError(
                f"`lora_targets` has {target!r:.80}, which is no linear layer that LoRA can adapt in this model; "
                f"give some of {' '.join(known):.200}"
            )


METHOD = LoRAMethod
