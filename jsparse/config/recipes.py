"""Recipes: the defaults that go together, as changes to a `RunConfig`."""

import math
from collections.abc import Mapping
from typing import Any

COMPACT_RECIPE: dict[str, Any] = {
    "optimizer_state": "compact",
    "active_fraction": 0.25,
    "policy": "importance",
    "budget": "weights",
    "warmup_steps": 0,
    "anneal_steps": 0,
}
"""The defaults that go with compact state. A warm-up would need a pool of every chunk."""
FINE_TUNING = COMPACT_RECIPE | {"learning_rate": 2e-4}
"""The defaults of fine-tuning in chunks."""

WINDOW: dict[str, Any] = {"method": "window", "active_fraction": 0.25}
"""The defaults that go with a window."""
LORA: dict[str, Any] = {"method": "chunks", "active_fraction": 1.0, "relative_rate": False}
"""The defaults that go with adapters."""

_TUNING: dict[str, Any] = {"weight_decay": 0.0, "warmup_ratio": 0.1, "eval_at_start": True}
_TUNING |= {"pack": True, "pack_min_rows": 512, "precision": "auto", "train_unlearnt_tokens": True, "rehearsal": 0.25}
TUNE_WINDOW: dict[str, Any] = _TUNING | WINDOW | {"optimizer": "muon", "input_scaling": True, "adam_beta1": 0.8}
TUNE_WINDOW |= {"relative_rate": True, "learning_rate": 0.01, "lr_min_ratio": 0.25}
"""The defaults of `tune`. For a language model, the run finds a rate in the place of this one.

The momentum is short because it restarts at every move, and the rate ends high so that the last columns learn too.
"""
LEAST_RELATIVE_RATE = 1e-3
"""A lower `learning_rate` was likely meant as a plain one."""
TUNE_LORA = _TUNING | LORA | {"learning_rate": 1e-3, "input_scaling": True}
TUNE_CHUNKS = _TUNING | FINE_TUNING

PRUNE = _TUNING | {"learning_rate": 3e-4, "weight_schedule": "fixed", "precision": "bf16", "rehearsal": 0.0}
"""The defaults of `prune`."""

SMALL_SET = 128
"""The most records of which a default run holds none out."""

_TURNS = 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 32
_WANTED_STEPS, _LEAST_STEPS, _MOST_EPOCHS = 40, 24, 8


def window_fractions(width: int | None, steps: int) -> list[float]:
    """The shares of the columns that `tune` tries, from the one that it prefers down to those that save memory.

    The window narrows as the model's `width` grows, but not so far that a run of `steps` could hold each of its
    places for fewer than ten. Every share gets round all columns within the run.
    """
    by_width = min(max((width or 0) // 200, 4), 10)
    preferred = min(by_width, max(steps // 10, 4), steps)
    first = max(turns for turns in _TURNS if turns <= preferred)
    return [round(1 / turns, 5) for turns in _TURNS if first <= turns <= steps]


def default_epochs(steps_per_epoch: int) -> int:
    """One pass, or as many as a small set needs to be learnt. Many more would only make the model forget."""
    wanted, least = (math.ceil(steps / steps_per_epoch) for steps in (_WANTED_STEPS, _LEAST_STEPS))
    return max(min(wanted, _MOST_EPOCHS), least)


def train_recipe(given: Mapping[str, Any], *, pretrained: bool) -> dict[str, Any]:
    """The defaults of `train` that follow from the `given` settings, where it does not take those of `tune`."""
    if given.get("lora") or given.get("method") == "window":
        from_scratch = given.get("init_from") is None  # Random embeddings must not stay as they are.
        return (LORA if given.get("lora") else WINDOW) | {"train_embeddings": from_scratch}
    if given.get("weight_density", 1) < 1:
        return {"learning_rate": FINE_TUNING["learning_rate"]} if pretrained else {}
    return COMPACT_RECIPE if given.get("optimizer_state") == "compact" else {}


def tune_recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("lora"):
        return TUNE_LORA
    if given.get("method") == "chunks":
        return TUNE_CHUNKS
    # Taken as an absolute rate, the relative one would wreck the model.
    return TUNE_WINDOW | ({} if given.get("relative_rate", True) else {"learning_rate": FINE_TUNING["learning_rate"]})
