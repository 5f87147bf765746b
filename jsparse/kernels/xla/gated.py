"""A gated activation whose result is multiplied by a weight for each row."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels.array_types import sum_dtype

Gate = Callable[[Array, Array], Array]
"""An elementwise function of the gate and the values."""


def forward(gate: Gate, hidden: Array, weights: Array) -> Array:
    """Map `[..., 2 n]` and `[...]` to `[..., n]`. The first half is the gate, and the second the values."""
    halves = (half.astype(sum_dtype(hidden)) for half in jnp.split(hidden, 2, axis=-1))
    return (gate(*halves) * weights[..., None]).astype(hidden.dtype)


def backward(gate: Gate, hidden: Array, weights: Array, g: Array) -> tuple[Array, Array]:
    """Return the gradients of `hidden` and `weights`."""
    # Without the barrier XLA would keep what the forward pass computed on its way.
    hidden, weights, g = lax.optimization_barrier((hidden, weights, g))
    return jax.vjp(functools.partial(forward, gate), hidden, weights)[1](g)
