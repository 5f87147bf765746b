"""The matmul of a linear layer."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.ops.fp8 import FP8Activation, Quantized, input_gradient, matmul, on_array, unquantized


def linear(
    x: Array | FP8Activation, weight: Array | Quantized, bias: Array | None, *, fp8: bool = False, frozen: bool = False
) -> Any:
    """Compute `x @ weight.T + bias` in the type of `x`: `[..., in]`, `[out, in]`, `[out]` -> `[..., out]`.

    With `fp8`, the operands of this matmul and of dX are rounded to 8 bits. A weight that is `frozen` or
    `Quantized` gets no gradient. With `stop_gradient` instead, a scan would keep a copy of it for the backward pass.
    """
    if fp8:
        return add_bias(matmul(x, weight, frozen=frozen), bias)
    x = unquantized(x)
    if frozen or isinstance(weight, Quantized):
        return add_bias(_with_frozen(*like_varying((x, weight))), bias)
    return add_bias(jnp.einsum("...i,oi->...o", x, cast_for(x, weight)), bias)


def linear_dx(g: Array | FP8Activation, weight: Array | Quantized, *, fp8: bool) -> Array:
    """Compute `g @ weight`, as the backward pass of `linear` takes it."""
    return input_gradient(g, weight) if fp8 else unquantized(g) @ cast_for(unquantized(g), weight)


def add_bias(y: Any, bias: Array | None) -> Any:
    return y if bias is None else on_array(lambda y: _add_bias(*like_varying((y, bias))), y)


def check_operands(x: Array | FP8Activation, weight: Array | Quantized, bias: Array | None) -> None:
    x = unquantized(x)
    weight, floats = weight if isinstance(weight, Quantized) else (weight, weight)
    if weight.ndim != 2 or not weight.size or x.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"x must be [..., in] and weight [out, in], not {list(x.shape)} and {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{len(weight)}], one number for each row of weight, not {list(bias.shape)}")
    for name, array in (("x", x), ("weight", floats), ("bias", bias)):
        if array is not None and not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(f"{name} must hold floating-point numbers, not {array.dtype}")


def cast_for(x: Array, weight: Array | Quantized) -> Array:
    """Cast `weight` to the type of `x`. A widened copy is made only once `x` exists, so that it is short-lived.

    XLA would otherwise widen all weights first and keep them for the backward pass. On a CPU it drops barriers too
    early to prevent that, so the copy depends on a test of `x` that always holds.
    """
    wide = weight.widened(x.dtype) if isinstance(weight, Quantized) else weight.astype(x.dtype)
    if not (x.size and (isinstance(weight, Quantized) or weight.dtype.itemsize == 2 < x.dtype.itemsize)):
        return wide
    first = jax.lax.stop_gradient(x)[(0,) * x.ndim]
    return jnp.where((first >= 0) | (first < 0) | jnp.isnan(first), wide, 0)


@jax.custom_vjp
def _with_frozen(x: Array, weight: Array | Quantized) -> Array:
    return jnp.einsum("...i,oi->...o", x, cast_for(x, weight))


_with_frozen.defvjp(
    lambda x, weight: (_with_frozen(x, weight), weight), lambda weight, g: (linear_dx(g, weight, fp8=False), None)
)


@jax.custom_jvp
def _add_bias(y: Array, bias: Array) -> Array:
    return y + bias.astype(y.dtype)


@_add_bias.defjvp
def _add_bias_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """The transpose of this rule sums db in float32 and in two stages. In one, XLA leaves most of a GPU idle."""
    dy, db = tangents
    tokens, width = math.prod(dy.shape[:-1]), dy.shape[-1]
    group = 128 if tokens % 128 == 0 else tokens
    partial = jax.lax.optimization_barrier(jnp.broadcast_to(db.astype(sum_dtype(dy)), (tokens // group, 1, width)))
    spread = jnp.broadcast_to(partial, (tokens // group, group, width)).reshape(dy.shape)
    return _add_bias(*primals), dy + spread.astype(dy.dtype)
