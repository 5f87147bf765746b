"""The ways to train that benchmarks compare, each spelt as one word."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from jsparse.bench.shapes import Shape, encode_weight
from jsparse.checks import check_range
from jsparse.config.pruning import Pruning
from jsparse.config.recipes import COMPACT_RECIPE, LORA, train_recipe, tune_recipe
from jsparse.config.settings import kinds, typed, updated
from jsparse.config.training import Execution, Optimizer, Sparsity
from jsparse.parallel.mesh import AnyMesh
from jsparse.tasks.pruned import language_task
from jsparse.training.trainer import Trainer

_LONG_RUN = 10_000


@dataclasses.dataclass(frozen=True)
class Recipe:
    sparsity: Sparsity
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    dense_share: float = 0.0
    """The share of the run's time that is dense, before it turns sparse."""
    pruning: Pruning = dataclasses.field(default_factory=Pruning)
    mlp_share: float = 1.0
    """The share of their width that the MLPs have."""

    def __post_init__(self) -> None:
        check_range(self, "dense_share", 0, 1)
        check_range(self, "mlp_share", 0, 1, ends="(]")
        self.pruning.check_beside(self.sparsity, Execution())

    def trainer(
        self,
        shape: Shape,
        execution: Execution,
        dense_steps: int = 0,
        steps: int = _LONG_RUN,
        mesh: AnyMesh | None = None,
    ) -> Trainer:
        """That of a run of `steps`, until it is rescheduled."""
        sparsity = dataclasses.replace(self.sparsity, warmup_steps=dense_steps or self.sparsity.warmup_steps)
        task = language_task(self.pruning, encode_weight(shape.model, self.mlp_share), shape.length, shape.max_segments)
        return Trainer(task, sparsity, self.optimizer, execution, batch_size=shape.batch_size, steps=steps, mesh=mesh)

    @property
    def own_rate(self) -> float | None:
        """Where the search for its rate begins, if not where that of the others does."""
        return None if (rate := self.optimizer.learning_rate) == Optimizer.learning_rate else rate


def parse_recipe(word: str, *, tuning: bool, pretrained: bool = False) -> Recipe:
    """`dense`, `window`, `lora=RANK`, `weight_density=D` or none for chunks, and settings: `lora=16,optimizer=muon`.

    What is left out is as in `tune` for a `pretrained` model, and for a window whenever it is `tuning`. Else it is as
    in `train`, and chunks have compact state only when `tuning`.
    """
    values: dict[str, Any] = {}
    for name, _, text in (item.partition("=") for item in word.split(",")):
        values[name] = text
        with contextlib.suppress(ValueError):
            values[name] = json.loads(text)
    if values.pop("dense", None) is not None or values.keys() & {"weight_density", "mlp_share"}:
        values = {"method": "chunks", "active_fraction": 1.0} | values
    if values.pop("window", None) is not None:
        values["method"] = "window"
    given = typed(values, kinds(Recipe), Path(f"`recipes` {word}"))
    if "lora" in given and not tuning:
        raise ValueError(f"`recipes` {word}: lora needs `tune` or `model`")
    if tuning and given.keys() & {"weight_density", "mlp_share"}:
        raise ValueError(f"`recipes` {word}: its matrices differ from the base's; leave out `tune` and `model`")
    if pretrained or (tuning and given.get("method") == "window"):
        defaults = {name: value for name, value in tune_recipe(given).items() if name in kinds(Recipe)}
    elif given.get("method") == "window":
        defaults = train_recipe(given, pretrained=False)
    else:
        defaults = LORA if "lora" in given else COMPACT_RECIPE | ({} if tuning else {"optimizer_state": "full"})
    recipe = updated(Recipe(Sparsity()), defaults | given)
    sparsity = recipe.sparsity
    if recipe.dense_share and (
        sparsity.optimizer_state == "compact" or sparsity.active_fraction == 1 or sparsity.method == "window"
    ):
        raise ValueError(f"`recipes` {word}: dense_share needs optimizer_state=full and an active_fraction under 1")
    return recipe
