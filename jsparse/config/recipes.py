"""Recipes: the defaults that go together, as changes to a `RunConfig`."""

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
"""The defaults of `train` from a pretrained model."""

WINDOW: dict[str, Any] = {"method": "window", "active_fraction": 0.25}
"""The defaults that go with a window."""
LORA: dict[str, Any] = {"method": "chunks", "active_fraction": 1.0, "relative_rate": False}
"""The defaults that go with adapters."""

_TUNING: dict[str, Any] = {"weight_decay": 0.0, "warmup_ratio": 0.1, "eval_at_start": True}
_TUNING |= {"pack": True, "pack_min_rows": 512, "precision": "auto", "train_unlearnt_tokens": True}
TUNE_WINDOW: dict[str, Any] = _TUNING | WINDOW | {"optimizer": "muon", "relative_rate": True, "learning_rate": 0.01}
"""The defaults of `tune`. On text, `window_rate` takes the place of this rate."""
TUNE_LORA = _TUNING | LORA | {"learning_rate": 1e-3}
TUNE_CHUNKS = _TUNING | FINE_TUNING

PRUNE = _TUNING | {"learning_rate": 3e-4, "weight_schedule": "fixed", "precision": "bf16"}
"""The defaults of `prune`."""

TUNE_FRACTIONS = tuple(round(1 / turns, 5) for turns in (4, 5, 6, 8, 10, 12, 16, 20, 32))
"""Unless it is given one, `tune` takes the first of these that fits the devices."""


def window_rate(targets: float) -> float:
    """The relative rate of `tune` for steps in which so many tokens carry a loss.

    Muon's step has one size however noisy the gradient is, so short answers want about half the rate of plain text.
    Nothing was measured above 8,192 targets, and the rate rises no further.
    """
    return float(f"{0.015 * min(max(targets, 1) / 8192, 1) ** 0.3:.2g}")


def train_recipe(given: Mapping[str, Any], *, pretrained: bool) -> dict[str, Any]:
    """The defaults of `train` that follow from the `given` settings."""
    if given.get("lora") or given.get("method") == "window":
        from_scratch = given.get("init_from") is None  # Random embeddings must not stay as they are.
        return (LORA if given.get("lora") else WINDOW) | {"train_embeddings": from_scratch}
    if given.get("weight_density", 1) < 1:
        return {"learning_rate": FINE_TUNING["learning_rate"]} if pretrained else {}
    if pretrained:
        return FINE_TUNING
    return COMPACT_RECIPE if given.get("optimizer_state") == "compact" else {}


def tune_recipe(given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get("lora"):
        return TUNE_LORA
    if given.get("method") == "chunks":
        return TUNE_CHUNKS
    # Taken as an absolute rate, the relative one would wreck the model.
    return TUNE_WINDOW | ({} if given.get("relative_rate", True) else {"learning_rate": FINE_TUNING["learning_rate"]})
