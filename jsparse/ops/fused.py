"""Faster ways to the results of the blocks' layers.

Each is given what the ordinary layers make, takes its values from a faster matmul, and leaves the weights' gradients
to those layers, however they train. XLA then drops the matmuls whose results are no longer read.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying
from jsparse.kernels.choice import ATOM
from jsparse.ops.activations import gelu
from jsparse.ops.linear import linear

# Elements of the input, and of the hidden activations, from which the matmuls fill a card.
_LEAST_APART, _LEAST_HIDDEN = 2**23, 2**24


def split_matmul(pieces: list[Array], x: Array, weight: Array, bias: Array | None) -> list[Array]:
    """Return the `pieces` of `linear(x, weight, bias)`, each from a matmul of its own where that is cheaper."""
    if not _splits_weight(x):
        return pieces
    x, weight, bias = lax.stop_gradient((x, weight, bias))
    values, end = [], 0
    for piece in pieces:
        rows = slice(end, end + piece.shape[-1])
        end = rows.stop
        left, right = lax.optimization_barrier((x, weight[rows]))  # Or XLA joins the matmuls again.
        values.append(linear(left, right, None if bias is None else bias[rows]))
    return _with_values(pieces, values)


def fuses_gelu(x: Array, hidden: Array) -> bool:
    """Whether the fused kernels take an MLP from `x` to `hidden`, and were measured to be faster at its size."""
    width = x.shape[-1]
    if x.dtype != jnp.bfloat16 or hidden.size < _LEAST_HIDDEN or width > dispatch.tiles("gelu")["widest"]:
        return False
    whole_tiles = not (x.size // width % (2 * ATOM) or width % ATOM or hidden.shape[-1] % (2 * ATOM))
    return whole_tiles and _compiled_for_one_device(x)


def hidden_and_gelu(hidden: Array, x: Array, weight: Array, bias: Array | None) -> tuple[Array, Array]:
    """Compute `hidden`, which is `linear(x, weight, bias)`, and its GELU in one kernel."""
    x, weight, bias = lax.stop_gradient((x, weight, jnp.zeros(len(weight)) if bias is None else bias))
    fused = _gelu_kernel("forward", x.reshape(-1, x.shape[-1]), weight.astype(x.dtype), bias)
    hidden = _with_values(hidden, fused[0].reshape(hidden.shape))
    return hidden, _with_values(gelu(hidden), fused[1].reshape(hidden.shape))


def through_gelu(y: Array, hidden: Array, weight: Array) -> Array:
    """Return `y`, which is `gelu(hidden) @ weight.T` with its dX stopped. One kernel restores that gradient."""
    return _through_gelu(y, hidden, lax.stop_gradient(weight).astype(y.dtype))


def _splits_weight(x: Array) -> bool:
    """A split is a copy. The weight's must be much the smaller."""
    return dispatch.on_nvidia() and x.size >= max(_LEAST_APART, 4 * x.shape[-1] ** 2) and _compiled_for_one_device(x)


def _compiled_for_one_device(x: Array) -> bool:
    """Outside `jit` nothing drops the ordinary matmuls."""
    return isinstance(x, jax.core.Tracer) and not dispatch.partitioned(x)


@jax.custom_vjp
def _through_gelu(y: Array, hidden: Array, weight: Array) -> Array:
    return y


def _pull_back(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array, None]:
    hidden, weight = saved
    grad = _gelu_kernel("backward", g.reshape(-1, g.shape[-1]), weight, hidden.reshape(-1, hidden.shape[-1]))
    return g, grad.reshape(hidden.shape), None


_through_gelu.defvjp(lambda y, hidden, weight: (y, (hidden, weight)), _pull_back)


def _gelu_kernel(name: str, *arrays: Array) -> Any:
    from jsparse.kernels.mosaic import gelu

    return getattr(gelu, name)(*like_varying(arrays), **dispatch.limit_programs(dispatch.tiles("gelu")[name]))


@jax.custom_jvp
def _with_values(results: Any, values: Any) -> Any:
    """Return `values`, with the derivatives of `results`."""
    return values


_with_values.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
