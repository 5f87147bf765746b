"""A linear layer's forward and dX products on 8-bit floats, with one scale for each tensor.

Scales are powers of two. So a device without fp8 units multiplies exactly the same numbers in a wider type, and the
rounding hardly depends on how a batch is cut among devices and micro-batches.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.kernels.varying import like_varying

VALUES, GRADIENTS = jnp.float8_e4m3fn, jnp.float8_e5m2
_EXPONENT_BITS, _LEAST = 0x7F800000, 2.0**-90
_HEADROOM = 4


class Quantized(NamedTuple):
    """`values * scale`."""

    values: Array
    scale: Array

    def widened(self, dtype: DTypeLike) -> Array:
        """XLA folds this into cuBLASLt's fp8 product, where the card has one."""
        return self.values.astype(dtype) * self.scale.astype(dtype)


def scale_for(x: Array, dtype: DTypeLike = VALUES) -> Array:
    """The least power of two that keeps `x` under the largest power of two of `dtype`. Not finite if `x` is not."""
    largest = jnp.max(jnp.abs(x), initial=0).astype(jnp.float32)
    power = lax.bitcast_convert_type(lax.bitcast_convert_type(largest, jnp.int32) & _EXPONENT_BITS, jnp.float32)
    return jnp.maximum(power, _LEAST) * 2.0 ** (1 - math.floor(math.log2(float(jnp.finfo(dtype).max))))


def quantize(x: Array, dtype: DTypeLike = VALUES, scale: Array | None = None) -> Quantized:
    scale = scale_for(x, dtype) if scale is None else scale
    # Without the barrier XLA may drop a cast that is widened again, and an emulation would not round. It is flat so
    # that a transposition happens in the cast's kernel, and not in one after it.
    return Quantized(lax.optimization_barrier((x * (1 / scale)).astype(dtype).ravel()).reshape(x.shape), scale)


def lasting_scale(weight: Array) -> Array:
    """A scale for all of a run. It leaves room for 14, and for seven times the largest of `weight`."""
    return _HEADROOM * jnp.maximum(scale_for(weight), scale_for(jnp.float32(1)))


def narrowed(weight: Array, scale: Array) -> Array:
    """The 8-bit values of `weight`, as it is in bfloat16. What has outgrown the scale is cut off."""
    largest = float(jnp.finfo(VALUES).max)
    rounded = lax.reduce_precision(weight.astype(jnp.float32), 8, 7)  # XLA may skip a cast to bfloat16 and back.
    return jnp.clip(rounded * (1 / scale), -largest, largest).astype(VALUES)


def product(x: Array, weight: Quantized, *, backward: bool = False, bound: float | None = None) -> Array:
    """`x @ weight.T` in the type of `x`: `[..., k]`, `[n, k]` -> `[..., n]`. That is the one layout that Hopper takes.

    A gradient gets the type with the wider range, and sums without the fast accumulation, which drops low bits. A
    known `bound` on `abs(x)` saves a pass over it.
    """
    dtype = GRADIENTS if backward else VALUES
    scale = scale_for(x if bound is None else jnp.float32(bound), dtype)
    rows = quantize(x.reshape(-1, x.shape[-1]), dtype, scale).widened(x.dtype)
    precision = lax.Precision.HIGHEST if backward else lax.Precision.DEFAULT
    y = lax.dot_general(rows, weight.widened(x.dtype), (((1,), (1,)), ((), ())), precision=precision)
    return y.reshape(*x.shape[:-1], len(weight.values))


def input_gradient(g: Array, weight: Array | Quantized) -> Array:
    """`g @ weight`: `[..., out]`, `[out, in]` -> `[..., in]`."""
    values, scale = weight if isinstance(weight, Quantized) else (weight, scale_for(weight))  # XLA shares the scale.
    # Without the barrier the transposed copies of all layers could be made early, and held together.
    g, values = lax.optimization_barrier((g, values))
    transposed = Quantized(values.T, scale) if isinstance(weight, Quantized) else quantize(values.T, scale=scale)
    return product(g, transposed, backward=True)


def matmul(x: Array, weight: Array) -> Array:
    """`x @ weight.T`, and its dX, in fp8. dW is in the type of `x`, from `x` as it was before rounding."""
    return _matmul(*like_varying((x, weight)))


@jax.custom_vjp
def _matmul(x: Array, weight: Array) -> Array:
    return product(x, quantize(weight))


def _backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, weight = saved
    return input_gradient(g, weight), jnp.einsum("...o,...i->oi", g, x).astype(weight.dtype)


_matmul.defvjp(lambda x, weight: (_matmul(x, weight), (x, weight)), _backward)
