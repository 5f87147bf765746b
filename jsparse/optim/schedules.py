"""Schedules of the learning rate and of the active fraction."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def active_fraction(step: np.typing.ArrayLike, *, target: float, warmup: int, anneal: int) -> np.ndarray:
    """Share of chunks to train: all of them during warm-up, then a half cosine down to `target`.

    It runs on the host in float64: the host picks the compiled step by it, and must never disagree with the device.
    """
    elapsed = np.asarray(step) - warmup
    progress = np.clip(elapsed / anneal, 0, 1) if anneal else elapsed >= 0
    return target + (1 - target) * (1 + np.cos(np.pi * np.asarray(progress, np.float64))) / 2


def warmup_cosine(step: ArrayLike, *, peak: float, steps: int, warmup_ratio: float, min_ratio: float) -> Array:
    """A linear rise to `peak` over `warmup_ratio` of the run, then a half cosine to `min_ratio * peak` at its end."""
    warmup = max(1, math.floor(round(steps * warmup_ratio, 6)))  # Rounded first: 100 * 0.29 is 28.999...
    step = jnp.asarray(step, jnp.float32)
    progress = jnp.clip((step - warmup) / (steps - warmup), 0, 1) if steps > warmup else 1.0
    decayed = min_ratio + (1 - min_ratio) * (1 + jnp.cos(jnp.pi * progress)) / 2
    return peak * jnp.where(step < warmup, (step + 1) / warmup, decayed)
