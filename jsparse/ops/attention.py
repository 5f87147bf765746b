"""Causal attention by jsparse's own Hopper kernels, which skip what lies outside a query's window or record."""

import functools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying
from jsparse.kernels.choice import ATOM

SIZES = 64, 128
_LOG2_E = math.log2(math.e)
_LONGEST = 8192  # Over more keys than that, cuDNN's backward pass gains from having two matmuls fewer.


def suits(q: Array, keys: int, implementation: str | None) -> bool:
    """Tell whether the kernels take these queries, which see up to so many `keys` each."""
    return takes_heads(q.shape[3], q.dtype, keys, implementation) and 0 < q.size < 2**31 and not dispatch.partitioned(q)


def takes_heads(size: int, dtype: np.dtype, keys: int, implementation: str | None) -> bool:
    wanted = implementation == "mosaic" or (implementation is None and dispatch.on_hopper() and keys <= _LONGEST)
    return wanted and dtype == jnp.bfloat16 and size in SIZES


def attend(q: Array, k: Array, v: Array, reach: Array, scale: float, sinks: Array | None = None) -> Array:
    """Attend with `q`, `k` and `v` `[batch, tokens, heads, size]`. A query sees its own key and the `reach` before it.

    `reach` is `[batch, tokens]`, and rises by at most one from token to token. `sinks` `[heads]` are further
    scores in the softmax, without values.
    """
    tokens = q.shape[1]
    padding = [(0, 0), (0, -tokens % ATOM), (0, 0), (0, 0)]
    q, k, v, reach = (jnp.pad(part, padding[: part.ndim]) for part in (q, k, v, reach))
    first = jnp.arange(q.shape[1], dtype=jnp.int32) - reach.astype(jnp.int32)
    return _attend(scale, *like_varying((sinks, q, k, v, first)))[:, :tokens]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(scale: float, sinks: Array | None, q: Array, k: Array, v: Array, first: Array) -> Array:
    return _forward(scale, sinks, q, k, v, first)[0]


def _forward(scale: float, sinks: Array | None, *operands: Array) -> tuple[Array, tuple[Any, ...]]:
    # Without the barrier, XLA would run the kernel a second time to write its results into a scan's stacks.
    y, normalisers = jax.lax.optimization_barrier(_kernels().forward(*operands, scale=scale))
    if sinks is not None:  # With this result and these normalisers, the backward kernels need not know of the sinks.
        own = normalisers.reshape(len(y), len(sinks), -1)
        total = jnp.logaddexp2(own, _LOG2_E * sinks[:, None])
        y, normalisers = (y * jnp.exp2(own - total).mT[..., None]).astype(y.dtype), total.ravel()
    return y, (sinks, (*operands, y, normalisers))


def _backward(scale: float, residuals: tuple[Any, ...], g: Array) -> tuple:
    sinks, saved = residuals
    q, k, v, first, y, normalisers = saved
    rows, queries = jnp.indices(first.shape, jnp.int32)
    last = jax.lax.cummax(jnp.zeros_like(first).at[rows, first].max(queries), axis=1)
    dq, dots = _kernels().query_gradient(*saved, g, scale=scale)
    dk, dv = _kernels().key_gradients(q, k, v, last, normalisers, dots, g, scale=scale)
    if sinks is None:
        return None, dq, dk, dv, None
    shares = jnp.exp2(_LOG2_E * sinks[:, None] - normalisers.reshape(len(y), len(sinks), -1))
    return -jnp.sum(shares.mT[..., None] * y * g, axis=(0, 1, 3)), dq, dk, dv, None


_attend.defvjp(_forward, _backward)


def _kernels() -> ModuleType:
    return dispatch.kernel_module("mosaic", "attention")
