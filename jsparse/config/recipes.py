"""Recipes: the defaults of `train`, `tune` and `prune`, and the settings that each leaves to the run's plan."""

import math
from typing import Literal

from jsparse.config.methods import MethodConfig, Window
from jsparse.config.settings import Settings
from jsparse.config.training import MEMORY_OPTIONS

Verb = Literal["train", "tune", "prune"]

AUTO = "auto"
PLANNED = (
    *("block_size", "epochs", "active_fraction", "learning_rate"),
    *MEMORY_OPTIONS,
    *("shard_weights", "offload", "offload_optimizer", "eval_interval", "save_interval", "keep_checkpoints"),
)
"""The numbers and switches that may be `AUTO`. `runs/plan.py` gives them their values."""

_FOR_A_TRAINED_MODEL: Settings = {
    "weight_decay": 0.0,
    "warmup_ratio": 0.1,
    "eval_at_start": True,
    "pack": True,
    "pack_min_rows": 512,
    "train_unlearnt_tokens": True,
}
_TUNE: Settings = _FOR_A_TRAINED_MODEL | {"precision": "auto", "rehearsal": 0.25}
_PRUNE: Settings = _FOR_A_TRAINED_MODEL | {"learning_rate": 3e-4, "weight_schedule": "fixed"}

LEAST_RELATIVE_RATE = 1e-3
"""A lower relative `learning_rate` was likely meant as an absolute one."""
DEFAULT_BETA = 0.1
PREFERENCE_RATE = 0.1
"""DPO and KTO take this share of the learning rate that supervised training would."""
SMALL_SET = 128
"""The most records of which a default run holds none out."""

_TURNS = 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 32
_WANTED_STEPS, _LEAST_STEPS, _MOST_EPOCHS = 40, 24, 8


def recipe(verb: Verb, method: type[MethodConfig]) -> Settings:
    """Return the defaults of `verb` with `method`, as changes to a `RunConfig`."""
    if verb == "tune":
        return {"method": method.name, **_TUNE, **method.tuning_recipe}
    return {"method": method.name, **(_PRUNE if verb == "prune" else {})}


def auto_by_default(verb: Verb, method: type[MethodConfig]) -> set[str]:
    """Return the settings that `verb` leaves to the plan, unless they are given."""
    if verb == "train":
        return {"block_size"}
    fixed = set() if method is Window else {"active_fraction", "learning_rate"}
    return set(PLANNED) - fixed - ({"epochs"} if verb == "prune" else set())


def window_fractions(width: int | None, steps: int) -> list[float]:
    """Return the shares of the columns that `tune` tries, from the one that it prefers down to those that save memory.

    The window narrows as the model's `width` grows, but not so far that a run of `steps` could hold each of its
    places for fewer than ten. Every share gets round all columns within the run.
    """
    by_width = min(max((width or 0) // 200, 4), 10)
    preferred = min(by_width, max(steps // 10, 4), steps)
    first = max(turns for turns in _TURNS if turns <= preferred)
    return [round(1 / turns, 5) for turns in _TURNS if first <= turns <= steps]


def default_epochs(steps_per_epoch: int) -> int:
    """Return one epoch, or as many as a small set needs to be learnt. Many more would only make the model forget."""
    wanted, least = (math.ceil(steps / steps_per_epoch) for steps in (_WANTED_STEPS, _LEAST_STEPS))
    return max(min(wanted, _MOST_EPOCHS), least)
