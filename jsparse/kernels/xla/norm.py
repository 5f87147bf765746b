"""LayerNorm and RMSNorm over the last axis. With a bias the input is centred first; RMSNorm has none."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels.array_types import sum_dtype


def forward(x: Array, weight: Array, bias: Array | None, eps: float, *, staged: bool = False) -> Array:
    """Normalise `x`. `staged` stores the rows' statistics, so that a reader of a few columns needs no others."""
    y, stored = x.astype(sum_dtype(x)), jax.lax.optimization_barrier if staged else lambda statistic: statistic
    if bias is not None:
        y -= stored(y.mean(axis=-1, keepdims=True))
    y *= stored(jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + eps)) * weight
    return (y if bias is None else y + bias).astype(x.dtype)


def fork(x: Array, weight: Array, bias: Array | None, eps: float) -> tuple[Array, Array]:
    """Return the normalised `x`, and `x` itself for the residual branch."""
    return forward(x, weight, bias, eps), x


def backward(
    x: Array, weight: Array, bias: Array | None, eps: float, g: Array, bypass: Array
) -> tuple[Array, Array, Array | None]:
    """Return the gradients of `x`, `weight` and `bias` for the cotangent `g`. `bypass` is added to that of `x`."""
    dx, dw, db = jax.vjp(functools.partial(forward, eps=eps), x, weight, bias)[1](g)
    return dx + bypass, dw, db
