"""Training LoRA's adapters in place of the linear layers."""

import numpy as np

from jsparse.config.training import Sparsity
from jsparse.models.lora import ADAPTERS
from jsparse.optim.rules import Rule
from jsparse.training.gradients import Objective
from jsparse.training.methods.dense import Method


class Adapters(Method):
    smaller_state = "a lower `lora`"

    def __init__(self, objective: Objective, rule: Rule, config: Sparsity) -> None:
        shapes = objective.anatomy.shapes
        adapters = {name for name in shapes if name.endswith(ADAPTERS)}
        weights = {f"{name.rpartition('.')[0]}.weight" for name in adapters}
        frozen = weights if config.train_embeddings else shapes.keys() - adapters
        super().__init__(objective, rule, objective.anatomy.storage(frozen=frozen))
        self._share = sum(shapes[name].size for name in adapters) / sum(shapes[name].size for name in weights)

    def share(self, active: np.ndarray) -> float:
        return self._share
