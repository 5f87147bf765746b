"""The exact GELU by way of tanh, for kernels, which have no erf. It is met to 4e-5, and its slope to 1e-4."""

import jax.numpy as jnp
from jax import Array

FIT, _FLAT_FROM = (0.797422, 0.0370056, -0.000348563), 50.0


def inverse_tanh_of_erf(x: Array) -> tuple[Array, Array]:
    """Compute `atanh(erf(x / sqrt 2))` as `x` times a polynomial in its clipped square, and return that square too."""
    square = jnp.minimum(x * x, _FLAT_FROM)
    return x * (FIT[0] + square * (FIT[1] + square * FIT[2])), square
