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

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import varying_axes
from jsparse.ops.slices import split

RMS = 0.3
"""The size of an update at a learning rate of 1. It is about that of Adam's, so the two can share a learning rate."""

SQUARES_DECAY = 0.9
"""The decay of the running sum of each input column's squares."""
DAMPING = 0.1
"""Added to a column's squares, relative to the mean of its strip. It bounds the step of a column with tiny inputs."""

_A, _B, _C = 3.4445, -4.775, 2.0315
_STAGES = 2, 3  # The Newton-Schulz steps on each Gram matrix.
_TINY = 1e-30


def _unchanged(array: Array) -> Array:
    return array


class Matrix(NamedTuple):
    """How one leaf is orthogonalised. A leaf with a leading axis is a stack of such matrices."""

    parts: tuple[int, ...] | None = None
    """The rows of each matrix in it, such as q, k and v. Default: it is one."""
    strip: int | None = None
    """The most columns that are orthogonalised together. The cost of a weight grows with it."""
    gather: Callable[[Array], Array] = _unchanged
    """Turns a shard's piece into the whole leaf, so that every mesh takes the same step."""
    piece: Callable[[Array], Array] = _unchanged
    """Undoes `gather`."""
    inputs: np.ndarray | None = None
    """If it is scaled, where the squares of its input columns lie in the vector of all. A matrix has a run of them."""
    gathered_columns: Callable[[Array], Array] = _unchanged
    """Picks, from a number for each column of the whole leaf, those of the columns that `gather` gives."""
    experts: int = 1
    """Above 1, it has one part, which is so many matrices of one shape that share the squares of their inputs."""
    members: Array | None = None
    """If the leaf holds only some of a stack's matrices, their places in the stack."""


class MuonState(NamedTuple):
    input_squares: Array | None
    """The running sums for the columns of all matrices that are scaled, or `None` if there are none."""


def orthogonalize(matrices: Mapping[str, Matrix], dtype: DTypeLike) -> optax.GradientTransformationExtraArgs:
    """Bring the singular values of each update near to one another, and its root mean square to `RMS`.

    If matrices have `inputs`, `update` takes the step's `input_squares`. With `s = (square / mean(square) + DAMPING) **
    -0.5` for the columns of a strip, its update `U` becomes `NS(U * s) * s`. So the weights move least where their
    inputs are largest, and a step disturbs the model less.

    The matmuls run in `dtype`. Matrices of one shape go in one batch, since a GPU is idle during a small matmul.
    """

    def init(params: Mapping[str, Any]) -> MuonState:
        places = [matrices[name].inputs for name, leaf in params.items() if jax.tree.leaves(leaf)]
        size = max((place.max() + 1 for place in places if place is not None), default=0)
        return MuonState(jnp.zeros(size, jnp.float32) if size else None)

    def update(
        updates: Mapping[str, Any], state: MuonState, params: Any = None, *, input_squares: Any = None, **_: Any
    ) -> tuple[dict[str, Any], MuonState]:
        if state.input_squares is not None:
            state = MuonState(SQUARES_DECAY * state.input_squares + input_squares)
        leaves = {name: u for name, u in updates.items() if isinstance(u, Array)}
        parts = {name: _parts(matrices[name], u.astype(dtype)) for name, u in leaves.items()}
        squares = {name: _squares_by_strip(matrices[name], state) for name in leaves}
        strips = [(_strips(part, matrices[name].strip), squares[name]) for name in parts for part in parts[name]]
        results = iter(_in_batches(strips))
        joined = {name: jnp.concatenate([_joined(next(results), p.shape) for p in parts[name]], -2) for name in parts}
        joined = {name: u.reshape(*leaves[name].shape[:-2], -1, u.shape[-1]) for name, u in joined.items()}
        return {**updates} | {n: matrices[n].piece(u).astype(leaves[n].dtype) for n, u in joined.items()}, state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def newton_schulz(x: Array, columns: Array | None = None) -> Array:
    """Take five steps of `X <- a X + b X (X'X) + c X (X'X)^2` from `X / |X|`, on `[batch, rows, columns]`, to RMS 1.

    The factors `columns` `[batch, 1, columns]` multiply `X` before those steps and again after them.

    Each step multiplies `X` by a polynomial of its Gram matrix, so the steps run on that small matrix, and `X` is read
    twice a stage and not twice a step. Rounding gives a Gram matrix negative eigenvalues, which grow twelvefold in a
    step; so it is kept in float16, not bfloat16, and made anew for the second stage.
    """
    if x.shape[1] < x.shape[2] and columns is None:
        return newton_schulz(x.mT).mT
    if x.shape[1] < x.shape[2] and columns is not None:
        wide = newton_schulz((x * columns).astype(x.dtype)) * columns
        return (wide * jax.lax.rsqrt(jnp.square(wide).mean(axis=(1, 2), keepdims=True) + _TINY)).astype(x.dtype)
    small = jnp.float16 if x.dtype == jnp.bfloat16 else x.dtype
    eye = jnp.eye(x.shape[2], dtype=jnp.float32)
    for stage, steps in enumerate(_STAGES):
        gram = jnp.einsum("bri,brj->bij", x, x, preferred_element_type=jnp.promote_types(x.dtype, jnp.float32))
        if columns is not None and not stage:  # The factors act on the small matrices, and cost no pass over `X`.
            gram *= columns * columns.mT
        scale = 1 if stage else jax.lax.rsqrt(jnp.trace(gram, axis1=1, axis2=2)[:, None, None] + _TINY)
        gram, product = (gram * scale * scale).astype(small), None
        for _ in range(steps):
            factor = (_B * gram + _C * (gram @ gram) + (_A * eye).astype(small)).astype(small)
            half = gram @ factor
            product = factor if product is None else product @ factor
            gram = factor @ half
        if stage:  # The trace of the last Gram matrix, without its matmul.
            terms = factor.astype(jnp.float32) * half
            squares = jnp.sum(terms if columns is None else terms * jnp.square(columns), axis=(1, 2), keepdims=True)
            scale = jnp.where(squares > 0, jax.lax.rsqrt(squares / x[0].size), 0)
        if columns is not None:
            scale *= columns if stage else columns.mT
        x = x @ (product.astype(scale.dtype) * scale).astype(x.dtype)  # type: ignore[union-attr]
    return x


def strip_width(columns: int, most: int | None) -> int:
    count = -(-columns // (most or columns))
    return columns if count == 1 else -(-columns // (8 * count)) * 8


def _parts(matrix: Matrix, update: Array) -> list[Array]:
    whole = matrix.gather(update)
    if matrix.experts > 1:
        return [whole.reshape(*whole.shape[:-2], matrix.experts, -1, whole.shape[-1])]
    return jnp.split(whole, np.cumsum(matrix.parts or (0,))[:-1], axis=-2)


def _strips(part: Array, most: int | None) -> Array:
    """Cut `[..., rows, columns]` into `[strips, rows, width]`. Columns of zeros fill the last strip, and stay zero."""
    rows, columns = part.shape[-2:]
    width = strip_width(columns, most)
    count = -(-columns // width)
    padded = jnp.pad(part, [*[(0, 0)] * (part.ndim - 1), (0, count * width - columns)])
    return padded.reshape(*part.shape[:-1], count, width).swapaxes(-3, -2).reshape(-1, rows, width)


def _squares_by_strip(matrix: Matrix, state: MuonState) -> Array | None:
    """Return the inputs' squares as `[strips, 1, width]`, or `None` for a matrix that is not scaled."""
    if matrix.inputs is None or state.input_squares is None:
        return None
    places: Any = matrix.inputs if matrix.inputs.ndim > 1 else slice(matrix.inputs[0], matrix.inputs[-1] + 1)
    if matrix.members is not None and matrix.inputs.ndim > 1:
        places = jnp.asarray(matrix.inputs)[matrix.members]
    squares = matrix.gathered_columns(state.input_squares[places])[..., None, :]
    if matrix.experts > 1:
        squares = squares.repeat(matrix.experts, axis=-2)[..., None, :]
    return _strips(squares, matrix.strip)


def _column_factors(squares: Array) -> Array:
    """Return each column's factor `s`. The zeros that fill a strip do not count in its mean."""
    mean = squares.sum(axis=2, keepdims=True) / jnp.maximum((squares > 0).sum(axis=2, keepdims=True), 1)
    return jax.lax.rsqrt(squares / (mean + _TINY) + DAMPING)


def _joined(strips: Array, shape: tuple[int, ...]) -> Array:
    """Undo `_strips`, and bring the real columns of each strip to `RMS`."""
    (*stack, rows, columns), width = shape, strips.shape[2]
    real = np.minimum(columns - np.arange(columns) // width * width, width)
    scale = RMS * np.sqrt(real / width, dtype=np.float32)
    padded = strips.reshape(*stack, -1, rows, width).swapaxes(-3, -2).reshape(*stack, rows, -1)
    return padded[..., :columns].astype(jnp.float32) * scale


def _each_or_all(batch: Array, factors: Array | None) -> Array:
    """A CPU gains nothing by a batch, and its sums would then depend on how many matrices there are."""
    if dispatch.target()[0] != "cpu":
        return newton_schulz(batch, factors)
    alone = jax.tree.map(lambda x: x[:, None], (batch, factors))
    return jax.lax.map(lambda one: newton_schulz(*one)[0], alone)


def _in_batches(strips: Sequence[tuple[Array, Array | None]]) -> list[Array]:
    """Run `newton_schulz` on each part's strips, scaled by their squares if they have any, once for each shape."""
    alike = collections.defaultdict(list)
    results: dict[int, Array] = {}
    for index, (array, squares) in enumerate(strips):
        alike[array.shape[1:], varying_axes(array), squares is None].append(index)
    for indices in alike.values():
        arrays, all_squares = zip(*(strips[index] for index in indices), strict=True)
        factors = None if all_squares[0] is None else _column_factors(jnp.concatenate(all_squares))
        batch = _each_or_all(jnp.concatenate(arrays), factors)
        results |= dict(zip(indices, split(batch, list(map(len, arrays))), strict=True))
    return [results[index] for index in range(len(strips))]
