"""Activation functions."""

import jax
from jax import Array

from jsparse.layouts.chunks import sum_dtype


@jax.checkpoint
def gelu(x: Array) -> Array:
    """The exact GELU. `jax.nn.gelu` takes the slower `erfc`, and stores a second array for the backward pass."""
    wide = x.astype(sum_dtype(x))
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


@jax.checkpoint
def tanh_gelu(x: Array) -> Array:
    """The approximation that GPT-2 was trained with."""
    return jax.nn.gelu(x.astype(sum_dtype(x)), approximate=True).astype(x.dtype)


def swiglu(x: Array) -> Array:
    """`[..., 2 n]` -> `[..., n]`: the first half is the gate, and the second the values."""
    gate, values = jax.numpy.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * values
