"""The ways to train that benchmarks compare, each spelt as one word."""

import contextlib
import dataclasses
import functools
import json
from pathlib import Path

from jsparse.bench.lora import add_adapters
from jsparse.bench.shapes import Shape
from jsparse.checks import check_range
from jsparse.config.settings import kinds, typed, updated
from jsparse.config.training import COMPACT_RECIPE, Execution, Optimizer, Sparsity
from jsparse.training.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class Recipe:
    sparsity: Sparsity
    lora: int | None = None
    """The rank of adapters that train in place of the matrices."""
    dense_share: float = 0.0
    """The share of the run's time that is dense, before it turns sparse."""

    def __post_init__(self) -> None:
        check_range(self, "lora", 1)
        check_range(self, "dense_share", 0, 1)

    def trainer(self, shape: Shape, execution: Execution, dense_steps: int = 0) -> Trainer:
        """With the default AdamW, and a length that is yet to be set."""
        sparsity = dataclasses.replace(self.sparsity, warmup_steps=dense_steps or self.sparsity.warmup_steps)
        adapt = None if self.lora is None else functools.partial(add_adapters, rank=self.lora)
        return Trainer(shape.model, sparsity, Optimizer(), execution, batch_size=shape.batch_size, steps=1, adapt=adapt)


def parse_recipe(word: str, *, tuning: bool) -> Recipe:
    """`dense`, `lora=RANK`, or settings such as `active_fraction=0.25,chunk_size=16`.

    Settings that are left out are those of fine-tuning, but with full state when training from scratch.
    """
    values = {}
    for name, _, text in (item.partition("=") for item in word.split(",") if item != "dense"):
        values[name] = text
        with contextlib.suppress(ValueError):
            values[name] = json.loads(text)
    settings = typed(values, kinds(Recipe), Path(f"`recipes` {word}"))
    if "lora" in settings and (len(settings) > 1 or not tuning):
        raise ValueError(f"`recipes` {word}: lora needs `tune`, and takes no other setting")
    if not settings or "lora" in settings:
        return Recipe(Sparsity(1), settings.get("lora"))
    recipe = updated(Recipe(Sparsity()), COMPACT_RECIPE | ({} if tuning else {"optimizer_state": "full"}) | settings)
    if recipe.dense_share and (recipe.sparsity.optimizer_state == "compact" or recipe.sparsity.active_fraction == 1):
        raise ValueError(f"`recipes` {word}: dense_share needs optimizer_state=full and an active_fraction under 1")
    return recipe
