"""Schedules of the learning rate and of the active fraction."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike


def active_fraction(step: np.typing.ArrayLike, *, target: float, warmup: int, anneal: int) -> np.ndarray:
    """Return the share of chunks to train: all of them during warm-up, then a half cosine down to `target`.

    It runs on the host in float64: the host picks the compiled step by it, and must never disagree with the device.
    """
    elapsed = np.asarray(step) - warmup
    progress = np.clip(elapsed / anneal, 0, 1) if anneal else elapsed >= 0
    return target + (1 - target) * (1 + np.cos(np.pi * np.asarray(progress, np.float64))) / 2


class Schedule(NamedTuple):
    """A linear rise to `peak` in `warmup` steps, then a half cosine to `min_ratio * peak` at `steps`.

    It is data, so another learning rate or length compiles nothing.
    """

    peak: ArrayLike
    warmup: ArrayLike
    steps: ArrayLike
    min_ratio: ArrayLike

    def __call__(self, step: ArrayLike) -> Array:
        step, peak, warmup, steps, min_ratio = (jnp.asarray(number, jnp.float32) for number in (step, *self))
        progress = jnp.where(steps > warmup, jnp.clip((step - warmup) / jnp.maximum(steps - warmup, 1), 0, 1), 1)
        decayed = min_ratio + (1 - min_ratio) * (1 + jnp.cos(jnp.pi * progress)) / 2
        return peak * jnp.where(step < warmup, (step + 1) / warmup, decayed)


def warmup_cosine(*, peak: float, steps: int, warmup_ratio: float, min_ratio: float) -> Schedule:
    """Return the schedule that rises for `warmup_ratio` of the run."""
    warmup = max(1, math.floor(round(steps * warmup_ratio, 6)))  # Rounded first: 100 * 0.29 is 28.999...
    return Schedule(*(np.float32(number) for number in (peak, warmup, steps, min_ratio)))
