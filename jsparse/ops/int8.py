"""A linear layer's forward and dX matmuls on 8-bit integers, with a scale for each token and each row of the weight.

Integers have no range to spare for outliers, so a Hadamard matrix `H` first spreads every input over its group of
columns. The weight is held as `weight @ H`, and `x @ weight.T` is `(x @ H) @ (weight @ H).T / group`.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse.kernels.array_types import like_varying
from jsparse.ops.fp8 import Quantized

GROUP = 64
"""The most columns that are rotated together."""
LARGEST = 127
_FINE = 128
_LEAST_TOKEN = 2.0**-90


def hadamard(group: int) -> np.ndarray:
    """Return Sylvester's symmetric matrix of ones and minus ones, whose square is `group` times the identity."""
    return functools.reduce(np.kron, [np.array([[1, 1], [1, -1]])] * int(math.log2(group)), np.ones((1, 1)))


def rotate(x: Array, group: int, dtype: jnp.dtype | None = None) -> Array:
    """Multiply each group of columns of `x` `[..., width]` by the Hadamard matrix. The result has `dtype`, if given."""
    matrix = jnp.asarray(hadamard(group), x.dtype)
    return jnp.matmul(x.reshape(-1, group), matrix, preferred_element_type=dtype).reshape(x.shape)


def encode(weight: Array, scale: Array, group: int) -> Array:
    """Round the rotated `weight` `[out, whole groups]` to multiples of `scale` `[out]`. What is too large is clipped.

    The rotation adds up small whole numbers, which is exact in any order. So some groups get the same bits when they
    are encoded alone as within their matrix, whichever kernels XLA chooses.
    """
    fine = jnp.round(_as_bfloat16(weight) * (_FINE / scale)[:, None]).clip(-LARGEST * _FINE, LARGEST * _FINE)
    rotated = rotate(_as_bfloat16(fine).astype(jnp.bfloat16), group, jnp.dtype(jnp.float32))
    return jnp.round(rotated / _FINE).clip(-LARGEST, LARGEST).astype(jnp.int8)


def matmul(x: Array, weight: Quantized, group: int) -> Array:
    """Compute `x @ weight.T`, and its dX, for an `encode`d weight: `[..., in]`, `[out, in]` -> `[..., out]`."""
    return _matmul(group, *like_varying((x, weight)))


def input_gradient(g: Array, weight: Quantized, group: int) -> Array:
    """Compute `g @ weight`. This sums over the weight's rows, so their scales go into `g` before it is rounded."""
    # Without the barrier the transposed copies of all layers could be made early, and held together.
    g, values = lax.optimization_barrier((g, weight.values))
    return rotate(_rounded_matmul(g * (weight.scale / group), values.T).astype(g.dtype), group)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matmul(group: int, x: Array, weight: Quantized) -> Array:
    return (_rounded_matmul(rotate(x, group), weight.values) * (weight.scale / group)).astype(x.dtype)


_matmul.defvjp(
    lambda group, x, weight: (_matmul(group, x, weight), weight),
    lambda group, weight, g: (input_gradient(g, weight, group), None),
)


def _rounded_matmul(x: Array, values: Array) -> Array:
    """Round each token of `x` `[..., k]` to integers, and multiply by `values` `[n, k]`. The result is float32."""
    with jax.named_scope("cast"):
        rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
        scale = jnp.maximum(jnp.max(jnp.abs(rows), axis=1, keepdims=True), _LEAST_TOKEN) / LARGEST
        rounded = jnp.round(rows * (1 / scale)).astype(jnp.int8)
    sums = lax.dot_general(rounded, values, (((1,), (1,)), ((), ())), preferred_element_type=jnp.int32)
    return (sums * scale).reshape(*x.shape[:-1], len(values))


def _as_bfloat16(x: Array) -> Array:
    """XLA may skip a cast to bfloat16 and back, but not this."""
    return lax.reduce_precision(x.astype(jnp.float32), 8, 7)
