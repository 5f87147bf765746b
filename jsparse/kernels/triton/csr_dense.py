"""From the values to the dense matrix and back, for the dense method.

A program owns a run of the flattened matrix. The pattern's bitmap tells it which elements are entries, and counting
the bits below one gives its place in the values. So the matrix is passed over once, in order, it needs no clearing
first, and no index is read for an entry. A thin pattern has no bitmap: there a program clears one row and then writes
its entries, while the row is still in L2.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt
from jax.typing import DTypeLike

from jsparse.kernels.csr_operands import MIN_DENSITY, NARROW, WORD, Pattern
from jsparse.kernels.dispatch import interpreted
from jsparse.kernels.triton.launch import launch
from jsparse.kernels.xla import csr as xla

_WORDS_PER_PROGRAM = 64
_ZEROS_PER_STEP, _ENTRIES_PER_STEP = 1024, 256


def densify(pattern: Pattern, values: Array, dtype: DTypeLike) -> Array:
    """The matrix `[rows, columns]` with `values` [nnz] at its entries."""
    if not _has_bitmap(pattern):
        return _by_rows(pattern, values, dtype) if pattern.shape[1] <= NARROW else xla.densify(pattern, values, dtype)
    size = math.prod(pattern.shape)

    def kernel(words: Any, starts: Any, values: Any, matrix: Any) -> None:
        element, is_entry, place = _locate(words, starts)
        run = plt.load(values.at[place], mask=is_entry, other=0.0).astype(dtype)
        plt.store(matrix.at[element], run, mask=element < size)

    return _pass(kernel, pattern, values, jax.ShapeDtypeStruct((size,), dtype), "csr_densify").reshape(pattern.shape)


def sample(pattern: Pattern, matrix: Array) -> Array:
    """The entries `[nnz]` of a dense `matrix` [rows, columns]."""
    if not _has_bitmap(pattern) or pattern.density < MIN_DENSITY:
        return xla.sample(pattern, matrix)
    nnz = pattern.nnz

    def kernel(words: Any, starts: Any, matrix: Any, values: Any) -> None:
        element, is_entry, place = _locate(words, starts)
        # If Triton saw that the elements are contiguous, it would load them wide and reorder them in shared memory.
        run = plt.load(matrix.at[jnp.where(is_entry, element, 0)], mask=is_entry, other=0.0)
        plt.store(values.at[jnp.where(is_entry, place, nnz)], run, mask=is_entry)

    return _pass(kernel, pattern, matrix.ravel(), jax.ShapeDtypeStruct((nnz,), matrix.dtype), "csr_sample")


def _has_bitmap(pattern: Pattern) -> bool:
    return pattern.bitmap is not None and pattern.bitmap.words is not None


def _by_rows(pattern: Pattern, values: Array, dtype: DTypeLike) -> Array:
    height, width = pattern.shape

    def kernel(offsets: Any, columns: Any, values: Any, matrix: Any) -> None:
        row = pl.program_id(0)
        first, last = offsets[row], offsets[row + 1]

        @pl.loop(0, pl.cdiv(width, _ZEROS_PER_STEP))
        def _clear(step: Array) -> None:
            column = step * _ZEROS_PER_STEP + jnp.arange(_ZEROS_PER_STEP)
            plt.store(matrix.at[row, column], jnp.zeros(_ZEROS_PER_STEP, dtype), mask=column < width)

        if not interpreted():  # An entry's zero was written by another thread.
            plt.debug_barrier()

        @pl.loop(0, pl.cdiv(last - first, _ENTRIES_PER_STEP))
        def _fill(step: Array) -> None:
            entry = first + step * _ENTRIES_PER_STEP + jnp.arange(_ENTRIES_PER_STEP)
            column, value = (plt.load(ref.at[entry], mask=entry < last, other=0) for ref in (columns, values))
            column = jnp.where(entry < last, column.astype(jnp.int32), width)
            plt.store(matrix.at[row, column], value.astype(dtype), mask=entry < last)

    inputs, matrix = (
        [pattern.by_row.offsets, pattern.by_row.columns, values],
        jax.ShapeDtypeStruct(pattern.shape, dtype),
    )
    return launch(kernel, inputs, [matrix], grid=(height,), name="csr_densify_rows")[0]


def _pass(kernel: Any, pattern: Any, source: Array, target: jax.ShapeDtypeStruct, name: str) -> Array:
    words, starts = pattern.bitmap.words, pattern.bitmap.starts
    grid = (pl.cdiv(len(words), _WORDS_PER_PROGRAM),)
    return launch(kernel, [words, starts, source], [target], grid=grid, name=name)[0]


def _locate(words: Any, starts: Any) -> tuple[Array, Array, Array]:
    """This program's elements, whether each is an entry, and if so its place in the values; all `[words, 32]`."""
    index = pl.program_id(0) * _WORDS_PER_PROGRAM + jnp.arange(_WORDS_PER_PROGRAM)
    word, start = (plt.load(ref.at[index], mask=index < ref.shape[0], other=0) for ref in (words, starts))
    word, bit = word[:, None], lax.broadcasted_iota(jnp.int32, (_WORDS_PER_PROGRAM, WORD), 1)
    place = start[:, None] + lax.population_count(word & ((1 << bit) - 1))
    return index[:, None] * WORD + jnp.arange(WORD)[None, :], (word >> bit) & 1 == 1, place
