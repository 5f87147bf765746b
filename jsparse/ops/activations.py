"""Activation functions."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.kernels.xla import gated

_LEAST_GATE = 1e-18


@jax.checkpoint
def gelu(x: Array) -> Array:
    """Return the exact GELU. `jax.nn.gelu` takes the slower `erfc`, and stores a second array for the backward pass."""
    wide = x.astype(sum_dtype(x))
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


@jax.checkpoint
def tanh_gelu(x: Array) -> Array:
    """Return the approximation that GPT-2 was trained with."""
    return jax.nn.gelu(x.astype(sum_dtype(x)), approximate=True).astype(x.dtype)


@functools.partial(jax.checkpoint, static_argnums=0)
def geglu(activation: Callable[[Array], Array], x: Array) -> Array:
    """Gate as `swiglu` does, with one of the GELUs on the gate."""
    gate, values = jnp.split(x, 2, axis=-1)
    return (activation(gate.astype(sum_dtype(x))) * values).astype(x.dtype)


def silu_gate(gate: Array, values: Array) -> Array:
    return jax.nn.silu(gate) * values


def clamped_gate(gate: Array, values: Array) -> Array:
    """Gate as `silu_gate` does, with the constants that gpt-oss was trained with."""
    gate = jnp.minimum(gate, 7)
    return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(values, -7, 7) + 1)


def weighted_glu(gate: gated.Gate, x: Array, weights: Array, implementation: str | None) -> Array:
    """Apply `gate` to the halves of `x` `[..., 2 n]`, and multiply by `weights` `[...]`. Only those two are kept."""
    return _weighted_glu(gate, dispatch.resolve_dense(implementation, x), *like_varying((x, weights)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _weighted_glu(gate: gated.Gate, backend: str, x: Array, weights: Array) -> Array:
    return gated.forward(gate, x, weights)


_weighted_glu.defvjp(
    lambda gate, backend, *inputs: (gated.forward(gate, *inputs), inputs),
    lambda gate, backend, inputs, g: dispatch.kernel_module(backend, "gated").backward(gate, *inputs, g),
)


def soft_cap(x: Array, cap: float | None) -> Array:
    return x if cap is None else (cap * jnp.tanh(x.astype(sum_dtype(x)) / cap)).astype(x.dtype)


def swiglu(x: Array) -> Array:
    """Map `[..., 2 n]` to `[..., n]`. The first half is the gate, and the second the values."""
    # In float16 the result behind a small gate underflows.
    return _swiglu.fun(x) if x.dtype == jnp.float16 else _swiglu(x)


@jax.custom_vjp
def _swiglu(x: Array) -> Array:
    """The backward pass reads the gate and the result, which the next layer keeps anyway, and needs no values."""
    return gate_and_result(*jnp.split(x, 2, axis=-1))[1]


def nonzero_gate(gate: Array) -> Array:
    """Behind a gate of exactly zero, the result would hold no trace of the values."""
    return jnp.where(jnp.abs(gate) < _LEAST_GATE, _LEAST_GATE, gate)


def gate_and_result(gate: Array, values: Array) -> tuple[Array, Array]:
    gate = nonzero_gate(gate)
    return gate, (jax.nn.silu(gate.astype(sum_dtype(gate))) * values).astype(gate.dtype)


def _swiglu_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    # Without the barrier XLA would cut the gate out in the backward pass, and keep all of `x` until then.
    gate, y = jax.lax.optimization_barrier(gate_and_result(*jnp.split(x, 2, axis=-1)))
    return y, (gate, y)


def swiglu_gradients(saved: tuple[Array, Array], g: Array) -> list[Array]:
    """Return the gradients of the gate and of the values."""
    gate, y = (array.astype(sum_dtype(g)) for array in saved)
    sigmoid = jax.nn.sigmoid(gate)
    halves = y * (1 / gate + 1 - sigmoid) * g, gate * sigmoid * g  # The bracket is silu' / silu.
    return [half.astype(g.dtype) for half in halves]


_swiglu.defvjp(_swiglu_forward, lambda saved, g: (jnp.concatenate(swiglu_gradients(saved, g), axis=-1),))
