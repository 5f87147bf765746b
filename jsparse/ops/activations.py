"""Activation functions."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels.dtypes import sum_dtype
from jsparse.ops.fp8 import GRADIENTS, VALUES, Quantized, Rounded, round_rows, row_kernels

_LEAST_GATE = 1e-18


@jax.checkpoint
def gelu(x: Array) -> Array:
    """The exact GELU. `jax.nn.gelu` takes the slower `erfc`, and stores a second array for the backward pass."""
    wide = x.astype(sum_dtype(x))
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


@jax.checkpoint
def tanh_gelu(x: Array) -> Array:
    """The approximation that GPT-2 was trained with."""
    return jax.nn.gelu(x.astype(sum_dtype(x)), approximate=True).astype(x.dtype)


@functools.partial(jax.checkpoint, static_argnums=0)
def geglu(activation: Callable[[Array], Array], x: Array) -> Array:
    """As `swiglu`, with one of the GELUs on the gate."""
    gate, values = jnp.split(x, 2, axis=-1)
    return (activation(gate.astype(sum_dtype(x))) * values).astype(x.dtype)


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else (cap * jnp.tanh(x.astype(sum_dtype(x)) / cap)).astype(x.dtype)


def swiglu(x: Array) -> Array:
    """`[..., 2 n]` -> `[..., n]`: the first half is the gate, and the second the values."""
    # In float16 the result behind a small gate underflows.
    return _swiglu.fun(x) if x.dtype == jnp.float16 else _swiglu(x)


@jax.custom_vjp
def _swiglu(x: Array) -> Array:
    """The backward pass reads the gate and the result, which the next layer keeps anyway, and needs no values."""
    return _gate_and_result(*jnp.split(x, 2, axis=-1))[1]


def _nonzero(gate: Array) -> Array:
    """Behind a gate of exactly zero, the result would hold no trace of the values."""
    return jnp.where(jnp.abs(gate) < _LEAST_GATE, _LEAST_GATE, gate)


def _gate_and_result(gate: Array, values: Array) -> tuple[Array, Array]:
    gate = _nonzero(gate)
    return gate, (jax.nn.silu(gate.astype(sum_dtype(gate))) * values).astype(gate.dtype)


def _swiglu_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    # Without the barrier XLA would cut the gate out in the backward pass, and keep all of `x` until then.
    gate, y = jax.lax.optimization_barrier(_gate_and_result(*jnp.split(x, 2, axis=-1)))
    return y, (gate, y)


def _gradients(gate_and_result: tuple[Array, Array], g: Array) -> list[Array]:
    """Of the gate and of the values."""
    gate, y = (array.astype(sum_dtype(g)) for array in gate_and_result)
    sigmoid = jax.nn.sigmoid(gate)
    halves = y * (1 / gate + 1 - sigmoid) * g, gate * sigmoid * g  # The bracket is silu' / silu.
    return [half.astype(g.dtype) for half in halves]


_swiglu.defvjp(_swiglu_forward, lambda saved, g: (jnp.concatenate(_gradients(saved, g), axis=-1),))


def rounded_swiglu(x: Rounded, *, keeps_result: bool, implementation: str | None = None) -> Rounded:
    """`swiglu` between two 8-bit products, of which the first was asked to round `both_ways`.

    The result and the gradient are rounded in the pass that makes them, each token by its own scale. Unless the next
    layer `keeps_result` for its dW, the backward pass reads `x`, and nothing but the 8 bits is written.
    """
    return _rounded_swiglu(keeps_result, row_kernels(implementation, x.array).map_rows, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rounded_swiglu(keeps_result: bool, map_rows: Callable, x: Rounded) -> Rounded:
    return _rounded_forward(keeps_result, map_rows, x)[0]


def _rounded_forward(keeps_result: bool, map_rows: Callable, x: Rounded) -> tuple[Rounded, list[Array]]:
    def forward(gate: Array, values: Array) -> list[list[Array]]:
        gate, y = _gate_and_result(gate, values)
        return [*round_rows([y], VALUES), *([[gate], [y]] if keeps_result else [])]

    rows, width = x.array.reshape(-1, x.array.shape[-1]), x.array.shape[-1] // 2
    values, scale, *kept = map_rows(forward, [rows], width, "swiglu_forward")
    y = kept[1] if kept else _gate_and_result(*jnp.split(rows, 2, axis=-1))[1]  # XLA computes the part that is read.
    quantized, kept = jax.lax.optimization_barrier((Quantized(values, scale), kept))
    return Rounded(y.reshape(*x.array.shape[:-1], width), quantized), kept or [rows]


def _rounded_backward(keeps_result: bool, map_rows: Callable, saved: list[Array], cotangent: Rounded) -> tuple:
    def backward(gate: Array, other: Array, g: Array) -> list[list[Array]]:
        # A kernel's further columns are zeros, even where the gate was kept.
        halves = _gradients((_nonzero(gate), other) if keeps_result else _gate_and_result(gate, other), g)
        return [halves, *round_rows(halves, GRADIENTS)]

    *leading, width = cotangent.array.shape
    arrays = [*saved, cotangent.array.reshape(-1, width)]
    dx, *quantized = map_rows(backward, arrays, width, "swiglu_backward")
    return (Rounded(dx.reshape(*leading, 2 * width), Quantized(*quantized)),)


_rounded_swiglu.defvjp(_rounded_forward, _rounded_backward)
