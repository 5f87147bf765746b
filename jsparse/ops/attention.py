"""Causal attention by jsparse's own Hopper kernels, which skip what lies outside a query's window or record."""

import functools
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying
from jsparse.kernels.choice import ATOM

SIZES = 64, 128
_LONGEST = 8192  # Over more keys than that, cuDNN's backward pass gains from having two matmuls fewer.


def suits(q: Array, keys: int, implementation: str | None) -> bool:
    """Tell whether the kernels take these queries, which see up to so many `keys` each."""
    wanted = implementation == "mosaic" or (implementation is None and dispatch.on_hopper() and keys <= _LONGEST)
    fits = q.dtype == jnp.bfloat16 and q.shape[3] in SIZES and 0 < q.size < 2**31
    return wanted and fits and not dispatch.partitioned(q)


def attend(q: Array, k: Array, v: Array, reach: Array, scale: float) -> Array:
    """Attend with `q`, `k` and `v` `[batch, tokens, heads, size]`. A query sees its own key and the `reach` before it.

    `reach` is `[batch, tokens]`, and rises by at most one from token to token.
    """
    tokens = q.shape[1]
    padding = [(0, 0), (0, -tokens % ATOM), (0, 0), (0, 0)]
    q, k, v, reach = (jnp.pad(part, padding[: part.ndim]) for part in (q, k, v, reach))
    first = jnp.arange(q.shape[1], dtype=jnp.int32) - reach.astype(jnp.int32)
    return _attend(scale, *like_varying((q, k, v, first)))[:, :tokens]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(scale: float, q: Array, k: Array, v: Array, first: Array) -> Array:
    return _forward(scale, q, k, v, first)[0]


def _forward(scale: float, *operands: Array) -> tuple[Array, tuple[Array, ...]]:
    # Without the barrier, XLA would run the kernel a second time to write its results into a scan's stacks.
    y, normalisers = jax.lax.optimization_barrier(_kernels().forward(*operands, scale=scale))
    return y, (*operands, y, normalisers)


def _backward(scale: float, saved: tuple[Array, ...], g: Array) -> tuple:
    q, k, v, first, _, normalisers = saved
    rows, queries = jnp.indices(first.shape, jnp.int32)
    last = jax.lax.cummax(jnp.zeros_like(first).at[rows, first].max(queries), axis=1)
    dq, dots = _kernels().query_gradient(*saved, g, scale=scale)
    return dq, *_kernels().key_gradients(q, k, v, last, normalisers, dots, g, scale=scale), None


_attend.defvjp(_forward, _backward)


def _kernels() -> ModuleType:
    return dispatch.kernel_module("mosaic", "attention")
