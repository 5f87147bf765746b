"""A linear layer's forward and dX matmuls on 8-bit floats, with one scale for each tensor or for each token.

Scales are powers of two. So a device without fp8 units multiplies exactly the same numbers in a wider type, and the
rounding hardly depends on how a batch is cut among devices and micro-batches.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying
from jsparse.kernels.xla.quantize import RowQuantizer

E4M3 = jnp.float8_e4m3fn
"""The type of weights and activations."""
E5M2 = jnp.float8_e5m2
"""The type of gradients, which need the wider range."""
_EXPONENT_BITS, _LEAST = 0x7F800000, 2.0**-90


class Quantized(NamedTuple):
    """Stands for `values * scale`."""

    values: Array
    scale: Array

    def widened(self, dtype: DTypeLike) -> Array:
        """XLA folds this into cuBLASLt's fp8 matmul, where the card has one."""
        return self.values.astype(dtype) * self.scale.astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FP8Activation:
    """An activation together with its 8-bit form, which the kernel that made it has written in the same pass.

    `quantized` is `[tokens, width]`, with one scale or with `[tokens, 1]`. Derivatives are those of `array`.

    With `quantizes_gradient`, a layer's result is an `FP8Activation` too. Its `quantized` only holds a place: what
    reads the result must give the quantised gradient as its cotangent.
    """

    array: Array
    quantized: Quantized
    quantizes_gradient: bool = dataclasses.field(default=False, metadata={"static": True})


def unquantized(x: Array | FP8Activation) -> Array:
    return x.array if isinstance(x, FP8Activation) else x


def on_array(function: Callable[[Array], Array], x: Any) -> Any:
    """Apply `function` to `x`, or to the array in it if it is an `FP8Activation`."""
    return dataclasses.replace(x, array=function(x.array)) if isinstance(x, FP8Activation) else function(x)


def cotangent_of(x: Array | FP8Activation, dx: Array) -> Any:
    """Return `dx` in the form that a `custom_vjp` must give it for `x`."""
    return on_array(lambda _: dx, jax.tree.map(jnp.zeros_like, x))


@jax.named_scope("cast")
def quantize_activation(
    x: Array | FP8Activation, dtype: DTypeLike = E4M3, bound: ArrayLike | None = None
) -> FP8Activation:
    """Quantise `x` `[..., width]` with one scale. A known `bound` on `abs(x)` saves a pass over it."""
    if isinstance(x, FP8Activation):
        return x
    rows = lax.stop_gradient(x).reshape(-1, x.shape[-1])
    scale = scale_for(rows if bound is None else lax.stop_gradient(jnp.float32(bound)), dtype)
    return FP8Activation(x, quantize(rows, dtype, scale))


@jax.named_scope("cast")
def quantize_by_token(x: Array, implementation: str | None = None) -> FP8Activation:
    """Quantise each token with its own scale, in one pass. It pays where XLA can fuse the scaling of the result."""
    rows, how = lax.stop_gradient(x).reshape(-1, x.shape[-1]), by_token(lambda row: [[row]], E4M3, "round_tokens")
    values, scale = rounding_kernels("quantize", implementation, x).quantize_rows(how, [rows], x.shape[-1])
    return FP8Activation(x, Quantized(lax.optimization_barrier(values), scale))


def by_token(function: Callable, dtype: DTypeLike, name: str, *, keeps: bool = False) -> RowQuantizer:
    return RowQuantizer(function, keeps, dtype, functools.partial(_scale_over, dtype=dtype), name)


def rounding_kernels(operation: str, implementation: str | None, x: Array) -> ModuleType:
    """Choose the back end of an operation with 8-bit results. Triton has no e4m3 on a card without fp8 units."""
    able = dispatch.has_fp8() or dispatch.interpreted()
    return dispatch.backend(operation, dispatch.resolve_dense(implementation, x) if able else "xla")


def scale_for(x: Array, dtype: DTypeLike = E4M3) -> Array:
    """Find the least power of two that scales `x` into the range of `dtype`. It is not finite if `x` is not."""
    return _scale_over(jnp.max(jnp.abs(x), initial=0), dtype)


def _scale_over(largest: Array, dtype: DTypeLike) -> Array:
    exponent = lax.bitcast_convert_type(largest.astype(jnp.float32), jnp.int32) & _EXPONENT_BITS
    power = lax.bitcast_convert_type(exponent, jnp.float32)
    return jnp.maximum(power, _LEAST) * 2.0 ** (1 - math.floor(math.log2(float(jnp.finfo(dtype).max))))


@jax.named_scope("cast")
def quantize(x: Array, dtype: DTypeLike = E4M3, scale: Array | None = None) -> Quantized:
    scale = scale_for(x, dtype) if scale is None else scale
    # Without the barrier XLA may drop a cast that is widened again, and an emulation would not round. It is flat so
    # that a transposition happens in the cast's kernel, and not in one after it.
    return Quantized(lax.optimization_barrier((x * (1 / scale)).astype(dtype).ravel()).reshape(x.shape), scale)


def scaled_matmul(
    x: Array | FP8Activation, weight: Quantized, *, backward: bool = False, exact_sum: bool = False
) -> Array:
    """Compute `x @ weight.T` in the type of `x`: `[..., k]`, `[n, k]` -> `[..., n]`. Hopper takes no other layout.

    A gradient, as `backward` marks it, gets the type with the wider range. The fast accumulation drops low bits of the
    sum: far less than the operands' rounding, unless it has very many small terms, which needs `exact_sum`.
    """
    x = quantize_activation(x, E5M2 if backward else E4M3)
    (values, scale), dtype = x.quantized, x.array.dtype
    # XLA gives cuBLASLt only scalars. Tokens' scales go to the result, where the kernel that reads it applies them.
    rows = values.astype(dtype) if scale.ndim else x.quantized.widened(dtype)
    precision = lax.Precision.HIGHEST if exact_sum else lax.Precision.DEFAULT
    y = lax.dot_general(rows, weight.widened(dtype), (((1,), (1,)), ((), ())), precision=precision)
    return (y * scale.astype(dtype) if scale.ndim else y).reshape(*x.array.shape[:-1], len(weight.values))


def input_gradient(g: Array | FP8Activation, weight: Array | Quantized) -> Array:
    """Compute `g @ weight`: `[..., out]`, `[out, in]` -> `[..., in]`."""
    values, scale = weight if isinstance(weight, Quantized) else (weight, scale_for(weight))  # XLA shares the scale.
    # Without the barrier the transposed copies of all layers could be made early, and held together.
    g, values = lax.optimization_barrier((g, values))
    transposed = Quantized(values.T, scale) if isinstance(weight, Quantized) else quantize(values.T, scale=scale)
    return scaled_matmul(g, transposed, backward=True)


def matmul(x: Array | FP8Activation, weight: Array | Quantized, *, frozen: bool = False) -> Any:
    """Compute `x @ weight.T`, and its dX, in fp8. dW is in the type of `x`, from `x` as it was before rounding."""
    x = quantize_activation(x)
    return _matmul(
        x.quantizes_gradient,
        frozen or isinstance(weight, Quantized),
        *like_varying((x.array, lax.stop_gradient(x.quantized), weight)),
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(quantizes_gradient: bool, frozen: bool, x: Array, rows: Quantized, weight: Array | Quantized) -> Any:
    y = scaled_matmul(FP8Activation(x, rows), weight if isinstance(weight, Quantized) else quantize(weight))
    if not quantizes_gradient:
        return y
    tokens = len(rows.values)
    place = jnp.zeros_like(y, E5M2, (tokens, y.shape[-1])), jnp.zeros_like(y, jnp.float32, (tokens, 1))
    return FP8Activation(y, Quantized(*place))


def _forward(quantizes_gradient: bool, frozen: bool, x: Array, rows: Quantized, weight: Array | Quantized) -> tuple:
    return _matmul(quantizes_gradient, frozen, x, rows, weight), (None if frozen else x, weight)


def _backward(quantizes_gradient: bool, frozen: bool, saved: tuple, g: Array | FP8Activation) -> tuple:
    x, weight = saved
    dw = None if x is None else jnp.einsum("...o,...i->oi", unquantized(g), x).astype(weight.dtype)
    return input_gradient(g, weight), None, dw


_matmul.defvjp(_forward, _backward)
