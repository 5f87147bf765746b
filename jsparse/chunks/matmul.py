"""A linear layer whose backward pass skips the inactive chunks of output rows."""

import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jsparse.chunks.layout import ChunkedLayer, ChunkLayout, Selection
from jsparse.chunks.pool import add_pool
from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.kernels.choice import Problem, chunk_backend
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.ops.fp8 import FP8Activation, cotangent_of, input_gradient, unquantized
from jsparse.ops.linear import cast_for, check_operands, linear


class Backward(NamedTuple):
    """The static choices of a chunk-sparse backward pass."""

    chunk_size: int
    sparse_dx: bool
    implementation: str | None
    fp8: bool = False
    """Whether the forward matmul and an exact dX run in 8 bits."""


def chunk_linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    active: ArrayLike,
    *,
    chunk_size: int,
    sparse_dx: bool = False,
    implementation: str | None = None,
) -> Array:
    """Compute `x @ weight.T + bias`, with gradients for the active chunks of `weight` and `bias` only.

    The other rows of dW and db are zero, and are never computed. They are still stored: `sparse_value_and_grad` avoids
    that too. The matmul runs in the type of `x`, and all sums in float32 or wider.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`.
        bias: `[out]`, or `None`.
        active: bool `[out // chunk_size]`. It is data, so a new mask compiles nothing.
        chunk_size: rows in a chunk.
        sparse_dx: take dX from the active chunks only. That is faster, and no longer the true gradient.
        implementation: `"xla"`, `"triton"`, `"mosaic"`, or `None` for the best on the device.
    """
    x, weight, bias = jnp.asarray(x), jnp.asarray(weight), None if bias is None else jnp.asarray(bias)
    check_operands(x, weight, bias)
    layout = ChunkLayout((ChunkedLayer("weight", None if bias is None else "bias", *weight.shape),), chunk_size)
    dispatch.resolve(implementation, x.dtype)  # A bad name is refused now, not in the backward pass.
    backward = Backward(chunk_size, sparse_dx, implementation)
    return _masked(backward, *like_varying((x, weight, bias, Selection.from_mask(layout, active))))


def pooled_linear(
    x: Array | FP8Activation, weight: Array, bias: Array | None, chunks: ActiveChunks, pool: Array, backward: Backward
) -> tuple[Any, Array]:
    """Return `linear` and the unchanged `pool`. The active chunks' dW and db are added to its cotangent, in place."""
    check_operands(x, weight, bias)
    weight, bias = jax.lax.stop_gradient((weight, bias))
    dispatch.resolve(backward.implementation, unquantized(x).dtype)
    return _pooled(backward, *like_varying((x, weight, bias, chunks, pool)))


def _pull_back(
    backward: Backward, x: Array, weight: Array, bias: Array | None, chunks: ActiveChunks, given: Any, pool: Array
) -> tuple[Array, Array]:
    """Return dX, and `pool` plus the active chunks' dW and db."""
    if not x.size:
        return jnp.zeros_like(x), pool
    g = unquantized(given).reshape(-1, len(weight))
    stored, weight = weight, cast_for(g, weight)
    problem = Problem(len(g), len(weight), x.shape[-1], backward.chunk_size, x.dtype, pool.dtype)
    kernels = functools.partial(chunk_backend, problem=problem, implementation=backward.implementation)
    if backward.sparse_dx:
        dx = kernels("dx").sparse_dx(g, weight, chunks, chunk_size=problem.chunk_size)
    else:
        dx = input_gradient(given, stored) if backward.fp8 else g @ weight
    pool = kernels("dw").accumulate_dw(pool, g, x.reshape(len(g), -1), chunks, bias=bias is not None)
    # Without the barrier XLA may put off dW to the end of the step, and keep every layer's `g` until then.
    return jax.lax.optimization_barrier((dx.reshape(x.shape), pool))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _masked(backward: Backward, x: Array, weight: Array, bias: Array | None, selection: Selection) -> Array:
    return linear(x, weight, bias)


def _masked_forward(backward: Backward, x: Array, weight: Array, bias: Array | None, selection: Selection) -> tuple:
    return linear(x, weight, bias), (x, weight, bias, selection)


def _masked_backward(backward: Backward, saved: tuple, g: Array) -> tuple:
    x, weight, bias, selection = saved
    pool = jnp.zeros_like(x, sum_dtype(x, weight), selection.pool_shape)
    dx, pool = _pull_back(backward, x, weight, bias, selection.of_layers(0), g, pool)
    zeros = jax.tree.map(jnp.zeros_like, {"weight": weight, "bias": bias})
    (full,) = add_pool([zeros], pool, selection, backward.implementation)
    return dx, full["weight"], full.get("bias"), None


_masked.defvjp(_masked_forward, _masked_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _pooled(
    backward: Backward, x: Any, weight: Array, bias: Array | None, chunks: ActiveChunks, pool: Array
) -> tuple[Any, Array]:
    return linear(x, weight, bias, fp8=backward.fp8), pool


def _pooled_forward(
    backward: Backward, x: Any, weight: Array, bias: Array | None, chunks: ActiveChunks, pool: Array
) -> tuple:
    return (linear(x, weight, bias, fp8=backward.fp8), _first_order(pool)), (x, weight, bias, chunks)


def _pooled_backward(backward: Backward, saved: tuple, cotangents: tuple[Any, Array]) -> tuple:
    (x, weight, bias, chunks), (g, pool) = saved, cotangents
    dx, pool = _pull_back(backward, unquantized(x), weight, bias, chunks, jax.tree.map(_unbatched, g), pool)
    return cotangent_of(x, dx), None, None, None, pool


_pooled.defvjp(_pooled_forward, _pooled_backward)


@jax.custom_jvp
def _first_order(pool: Array) -> Array:
    return pool


@_first_order.defjvp
def _refuse_second_order(*_: object) -> NoReturn:
    """The outer derivative would see only stopped weights, and give them a gradient of zero."""
    raise ValueError(
        "the loss takes a gradient through a ChunkLinear (a gradient penalty), and sparse_value_and_grad has no second "
        "derivatives; make that layer an nnx.Linear"
    )


@jax.custom_batching.custom_vmap
def _unbatched(g: Array) -> Array:
    return g


@_unbatched.def_vmap
def _refuse_vmap(*_: object) -> NoReturn:
    """JAX would hand every example the whole pool and sum the results, counting later layers once an example."""
    raise ValueError(
        "ChunkLinear cannot run under vmap (jax.vmap or nnx.vmap) with sparse_value_and_grad; "
        "give it the whole batch, as it takes any leading axes"
    )
