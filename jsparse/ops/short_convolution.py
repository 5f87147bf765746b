"""What makes DeltaNet's q, k and v of its projection: a short causal convolution, SiLU, and a norm of each head."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying
from jsparse.kernels.xla import short_convolution as plain
from jsparse.kernels.xla.short_convolution import Part
from jsparse.ops.delta_rule import KERNEL_SIZE


def convolved_heads(
    x: Array, taps: Array, places: Array | None, parts: tuple[Part, ...], implementation: str | None = None
) -> list[Array]:
    """Do as `heads_after` of the XLA back end does, for `x` `[batch, tokens, channels]` before which lie only zeros."""
    suits = x.dtype == jnp.bfloat16 and all(part.size == KERNEL_SIZE for part in parts) and x.size < 2**31
    if suits and dispatch.resolve_dense(implementation, x) == "triton":
        return in_triton(x, taps, places, parts)
    return plain.heads_after(_after_zeros(x, taps), taps, places, parts)


def in_triton(x: Array, taps: Array, places: Array | None, parts: tuple[Part, ...]) -> list[Array]:
    """The heads all have one size, which is a power of two."""
    places = jnp.indices(x.shape[:2], jnp.int32)[1] if places is None else places.astype(jnp.int32)
    return _in_triton(parts, *like_varying((x, taps, places)))


def _after_zeros(x: Array, taps: Array) -> Array:
    return jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0)))


def _kernels() -> Any:
    return dispatch.kernel_module("triton", "short_convolution")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _in_triton(parts: tuple[Part, ...], x: Array, taps: Array, places: Array) -> list[Array]:
    return _kernels().forward(x, taps, places, parts)


def _forward(parts: tuple[Part, ...], *inputs: Array) -> tuple[list[Array], tuple[Array, ...]]:
    return _kernels().forward(*inputs, parts), inputs


def _backward(parts: tuple[Part, ...], inputs: tuple[Array, ...], grads: list[Array]) -> tuple[Array, Array, None]:
    """XLA takes the taps' gradient, so that it is dead code where they are frozen."""
    (x, taps, places), (dx, dy) = inputs, _kernels().backward(*inputs, parts, grads)
    y, to_taps = jax.vjp(lambda taps: plain.convolve(_after_zeros(x, taps), taps, places), taps)
    return dx, to_taps(dy.astype(y.dtype))[0], None


_in_triton.defvjp(_forward, _backward)
