"""Rounding that loses nothing on average."""

import jax
import jax.numpy as jnp
from jax import Array, lax


def round_stochastically(x: Array, key: Array) -> Array:
    """Round float32 `x` to one of its two neighbours in bfloat16, each with the chance that makes the mean `x`.

    The result is float32, so that a later cast to bfloat16 is exact.
    """
    return round_with(x, jax.random.bits(key, x.shape, jnp.uint16))


def round_with(x: Array, noise: Array) -> Array:
    """Round as `round_stochastically` does, given its uniform uint16 `noise`."""
    noisy = lax.bitcast_convert_type(x, jnp.uint32) + noise
    rounded = lax.bitcast_convert_type(noisy & jnp.uint32(0xFFFF0000), jnp.float32)
    return jnp.where(jnp.isfinite(x), rounded, x)
