"""Operands in the form that TMA and wgmma take: 16 bits, in whole blocks."""

import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels.choice import ATOM

# A float32 number is the sum of three bfloat16 terms. Six of the nine products of two such sums matter.
LEFT_TERMS, RIGHT_TERMS = (2, 1, 0, 1, 0, 0), (0, 1, 2, 0, 1, 0)


def bfloat16_terms(array: Array, order: tuple[int, ...], axis: int) -> Array:
    """A 16-bit array as it is; of a float32 one, its bfloat16 terms side by side along the axis that is summed over."""
    if array.dtype.itemsize == 2:
        return array
    terms = []
    for _ in range(3):
        terms.append(lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7))
        array -= terms[-1]
    return jnp.concatenate([terms[i] for i in order], axis).astype(jnp.bfloat16)


def pad_to_blocks(array: Array, *axes: int) -> Array:
    return jnp.pad(array, [(0, -size % ATOM * (axis in axes)) for axis, size in enumerate(array.shape)])
