"""What the chunk kernels share.

Each treats a layer's active rows as one gathered matrix and cuts it into tiles, so a tile may span several chunks and
any chunk size works. How many rows there are is known only at run time: a fixed number of programs share the tiles.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.chunk_operands import ActiveChunks

Ref = Any
MIN_DOT = 16


class Rows(NamedTuple):
    """A tile of active rows. Past the last one, `rows` repeats rows that exist, so loads need no mask."""

    rows: Array
    chunk: Array
    line: Array
    lane: Array
    real: Array


class Layer:
    """One layer's entry of the selection, read inside a kernel."""

    def __init__(self, chunks: ActiveChunks, member: int, chunk_size: int, lines: int = 0) -> None:
        layer = chunks.layers[member]
        self.first, self.count, self.start, self.offset = (chunks.table[layer, field] for field in range(4))
        self.ids, self.chunk_size, self.lines = chunks.ids, chunk_size, lines

    def tiles(self, height: int) -> Array:
        return ceil_div(self.count * self.chunk_size, height)

    def tile(self, index: Array, height: int) -> Rows:
        size = jnp.int32(self.chunk_size)
        place = span(index, height)
        slot = lax.div(place, size)
        lane = _runs_of(lax.rem(place, size), math.gcd(self.chunk_size, height))
        chunk = self.ids[self.first + jnp.minimum(slot, self.count - 1)]
        rows = _runs_of((chunk - self.offset) * size + lane, math.gcd(self.chunk_size, height))
        return Rows(rows, chunk, self.start + slot * self.lines, lane, slot < self.count)


def settings_for(kernel: str, operand: Array) -> dict[str, int]:
    """The table's settings for 16-bit operands, or those for wider ones, which take more shared memory."""
    return dispatch.tiles("chunk")[kernel if operand.dtype.itemsize == 2 or kernel == "map" else f"{kernel}_wide_type"]


def fit(tile: int, extent: int) -> int:
    return min(tile, max(MIN_DOT, pl.next_power_of_2(extent)))


def span(index: Array | int, length: int) -> Array:
    return index * length + jnp.arange(length, dtype=jnp.int32)


def ceil_div(a: Array, b: int) -> Array:
    return lax.div(a + (b - 1), jnp.int32(b))


def _runs_of(indices: Array, length: int) -> Array:
    """Tell Triton that `indices` come in aligned runs of consecutive values, so that it emits wide loads."""
    return plt.max_contiguous(pl.multiple_of(indices, (length,)), (length,))


def inside(indices: Array, extent: int) -> Array | None:
    """The mask of a span at an array's edge, or `None` where the tiles fit exactly."""
    return None if extent % len(indices) == 0 else indices < extent


def both(row_mask: Array | None, column_mask: Array | None, shape: tuple[int, ...]) -> Any:
    masks = [lax.broadcast_in_dim(m, shape, (axis,)) for axis, m in enumerate([row_mask, column_mask]) if m is not None]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def load(ref: Ref, rows: Array, columns: Array, row_mask: Array | None, column_mask: Array | None) -> Array:
    mask = both(row_mask, column_mask, (len(rows), len(columns)))
    return plt.load(ref.at[rows[:, None], columns[None, :]], mask=mask, other=None if mask is None else 0)


def dot(left: Array, right: Array, *, over: int) -> Array:
    return lax.dot_general(left, right, (((over,), (0,)), ((), ())), preferred_element_type=sum_dtype(left))
