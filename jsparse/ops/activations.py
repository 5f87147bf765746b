"""Activation functions."""

import jax
from jax import Array


def gelu(x: Array) -> Array:
    """The exact GELU. JAX's default is the tanh approximation."""
    return jax.nn.gelu(x, approximate=False)
