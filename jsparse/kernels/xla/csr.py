"""CSR matmuls in plain XLA, for every device.

The entries are taken a batch at a time, so the only temporary is one batch of gathered rows, whatever their number.
Dense operands are feature-major. Sums are float32, and a result is rounded once, at the end.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.kernels.csr_operands import MAX_SIDE, Pattern
from jsparse.kernels.dispatch import tiles


def spmm(pattern: Pattern, values: Array, b: Array, *, transpose: bool = False) -> Array:
    """Compute `W @ b` for `values` [nnz] and `b` [columns, tokens]; or `W.T @ b` for `b` [rows, tokens]."""
    targets, sources = (pattern.columns, pattern.rows) if transpose else (pattern.rows, pattern.columns)

    def add_batch(total: Array, batch: list[Array]) -> tuple[Array, None]:
        target, source, value = batch
        terms = value[:, None] * _rows_of(b, source)
        return total.at[target].add(terms, mode="drop", indices_are_sorted=not transpose), None

    zeros = jnp.zeros_like(b, jnp.float32, (pattern.shape[transpose], b.shape[1]))
    return lax.scan(add_batch, zeros, batches(b.shape[1], targets, sources, values))[0].astype(b.dtype)


def sddmm(pattern: Pattern, a: Array, b: Array) -> Array:
    """Compute `a @ b.T` at the entries, float32 [nnz], for `a` [rows, tokens] and `b` [columns, tokens]."""
    entries = batches(b.shape[1], pattern.rows, pattern.columns)
    return lax.map(lambda at: (_rows_of(a, at[0]) * _rows_of(b, at[1])).sum(1), entries).ravel()[: pattern.nnz]


def backward(pattern: Pattern, values: Array, dy: Array, x: Array) -> tuple[Array, Array]:
    """Compute dX [columns, tokens] and dValues [nnz] of `W @ x`, for `dy` [rows, tokens] and `x` [columns, tokens]."""
    return spmm(pattern, values, dy, transpose=True), sddmm(pattern, dy, x)


def densify(pattern: Pattern, values: Array, dtype: DTypeLike) -> Array:
    """Return the matrix `[rows, columns]` with `values` [nnz] at its entries."""
    entries = jnp.zeros_like(values, dtype, pattern.shape).at[pattern.rows, pattern.columns]
    return entries.set(values.astype(dtype), indices_are_sorted=True, unique_indices=True, mode="promise_in_bounds")


def sample(pattern: Pattern, matrix: Array) -> Array:
    """Return the entries `[nnz]` of a dense `matrix` [rows, columns]."""
    return jnp.asarray(matrix).at[pattern.rows, pattern.columns].get(mode="promise_in_bounds")


def _rows_of(matrix: Array, index: Array) -> Array:
    return jnp.asarray(matrix).at[index].get(mode="clip").astype(jnp.float32)


def batches(elements: int, *arrays: Array) -> list[Array]:
    """Cut each `[nnz]` into `[batches, size]`, if an entry gathers so many `elements`.

    Padding is an impossible index.
    """
    nnz = len(arrays[0])
    count = -(-nnz // max(tiles("csr")["xla_batch_elements"] // elements, 1))
    size = -(-nnz // count)
    return [jnp.pad(a, (0, count * size - nnz), constant_values=MAX_SIDE).reshape(count, size) for a in arrays]
