"""Muon's orthogonalisation, as an optax transformation over matrices by name."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

from jsparse.kernels.varying import varying_axes
from jsparse.ops.slices import split

RMS = 0.3
"""Of an update at a rate of 1. It is about that of Adam's, so the two can share a rate."""

_A, _B, _C = 3.4445, -4.775, 2.0315
_STAGES = 2, 3
_TINY = 1e-30


def _unchanged(array: Array) -> Array:
    return array


class Matrix(NamedTuple):
    """How one leaf is orthogonalised."""

    parts: tuple[int, ...] | None = None
    """The rows of each matrix in it, such as q, k and v. Default: it is one."""
    strip: int | None = None
    """The most columns that are orthogonalised together. The cost of a weight grows with it."""
    gather: Callable[[Array], Array] = _unchanged
    """From a shard's piece to the whole leaf, so that every mesh takes the same step."""
    piece: Callable[[Array], Array] = _unchanged


def orthogonalize(matrices: Mapping[str, Matrix], dtype: DTypeLike) -> optax.GradientTransformation:
    """Bring the singular values of each update near to one another, and its root mean square to `RMS`.

    The products run in `dtype`. Matrices of one shape go in one batch, since a GPU is idle during a small product.
    """

    def update(updates: Mapping[str, Any], params: Any = None) -> dict[str, Any]:
        leaves = {name: u for name, u in updates.items() if isinstance(u, Array)}
        parts = {name: _parts(matrices[name], u.astype(dtype)) for name, u in leaves.items()}
        strips = [_strips(part, matrices[name].strip) for name in parts for part in parts[name]]
        results = iter(_in_batches(newton_schulz, strips))
        joined = {name: jnp.concatenate([_joined(next(results), p.shape) for p in parts[name]]) for name in parts}
        return {**updates} | {n: matrices[n].piece(u).astype(leaves[n].dtype) for n, u in joined.items()}

    return optax.stateless(update)  # type: ignore[arg-type]


def newton_schulz(x: Array) -> Array:
    """Five steps of `X <- a X + b X (X'X) + c X (X'X)^2` from `X / |X|`, on `[batch, rows, columns]`; RMS 1.

    Each step multiplies `X` by a polynomial of its Gram matrix, so the steps run on that small matrix, and `X` is read
    twice a stage and not twice a step. Rounding gives a Gram matrix negative eigenvalues, which grow twelvefold in a
    step; so it is kept in float16, not bfloat16, and made anew for the second stage.
    """
    if x.shape[1] < x.shape[2]:
        return newton_schulz(x.mT).mT
    small, eye = jnp.float16 if x.dtype == jnp.bfloat16 else x.dtype, jnp.eye(x.shape[2], dtype=jnp.float32)
    for stage, steps in enumerate(_STAGES):
        gram = jnp.einsum("bri,brj->bij", x, x, preferred_element_type=jnp.promote_types(x.dtype, jnp.float32))
        scale = 1 if stage else jax.lax.rsqrt(jnp.trace(gram, axis1=1, axis2=2)[:, None, None] + _TINY)
        gram, product = (gram * scale * scale).astype(small), None
        for _ in range(steps):
            factor = (_B * gram + _C * (gram @ gram) + (_A * eye).astype(small)).astype(small)
            half, product = gram @ factor, factor if product is None else product @ factor
            gram = factor @ half
        if stage:  # The trace of the last Gram matrix, without its product.
            squares = jnp.sum(factor.astype(jnp.float32) * half, axis=(1, 2), keepdims=True)
            scale = jnp.where(squares > 0, jax.lax.rsqrt(squares / x[0].size), 0)
        x = x @ (product.astype(scale.dtype) * scale).astype(x.dtype)  # type: ignore[union-attr]
    return x


def strip_width(columns: int, most: int | None) -> int:
    count = -(-columns // (most or columns))
    return columns if count == 1 else -(-columns // (8 * count)) * 8


def _parts(matrix: Matrix, update: Array) -> list[Array]:
    return jnp.split(matrix.gather(update), np.cumsum(matrix.parts or (0,))[:-1])


def _strips(part: Array, most: int | None) -> Array:
    """`[rows, columns]` -> `[strips, rows, width]`. Columns of zeros fill the last strip, and stay zero."""
    rows, columns = part.shape
    width = strip_width(columns, most)
    count = -(-columns // width)
    return jnp.pad(part, ((0, 0), (0, count * width - columns))).reshape(rows, count, width).swapaxes(0, 1)


def _joined(strips: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `_strips`, with an RMS of `RMS` over the real columns of each strip."""
    (rows, columns), width = shape, strips.shape[2]
    real = np.minimum(columns - np.arange(columns) // width * width, width)
    scale = RMS * np.sqrt(real / width, dtype=np.float32)
    return strips.swapaxes(0, 1).reshape(rows, -1)[:, :columns].astype(jnp.float32) * scale


def _in_batches(function: Callable[[Array], Array], arrays: Sequence[Array]) -> list[Array]:
    """`function` of each array `[batch, ...]`, called once for all of one shape."""
    alike = collections.defaultdict(list)
    results: dict[int, Array] = {}
    for index, array in enumerate(arrays):
        alike[array.shape[1:], varying_axes(array)].append(index)
    for indices in alike.values():
        batch = function(jnp.concatenate([arrays[index] for index in indices]))
        results |= dict(zip(indices, split(batch, [len(arrays[i]) for i in indices]), strict=True))
    return [results[index] for index in range(len(arrays))]
