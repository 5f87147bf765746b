"""A CSR matrix as the kernels read it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array

MAX_SIDE = 2**24
NARROW = 2**16
"""The longest side whose indices fit uint16."""
WORD = 32
# The dense method holds the matrix and its float32 gradient: at this size, up to 2 GiB.
MAX_DENSE_ELEMENTS = 2**28
# Below this density a bitmap would take over 1.7 bytes an entry, and a gather by index beats a pass over the matrix.
MIN_DENSITY = 0.15


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a matrix or of its transpose. An array's shape follows from the rows and `nnz`.

    The arrays with a number for each entry are uint16 where the matrix's sides allow it, and all others int32.

    A long row is cut into several segments, so that no worker holds up the rest. Segments are ordered longest first:
    neighbours take equally long, and the short ones fill the gaps at the end.
    """

    offsets: Array
    """`[rows + 1]`: row `r` owns the entries from `offsets[r]` up to `offsets[r + 1]`."""
    columns: Array
    """`[nnz]`: each entry's column, ascending within a row."""
    permutation: Array | None
    """`[nnz]`: where each entry's value lies in `values`; `None` if the entries are in that order already.

    As uint16 it holds the low 16 bits, and `whole_place` finds the rest.
    """
    segments: Array
    """`[4, segments]`: row, first entry, length, and the slot for its partial sum (-1 if it is the whole row).

    Unused segments come last, with row -1 and length 0.
    """
    cuts: Array
    """`[3, cuts]`: for each row that was cut, the row, its first slot and its number of slots (0 if unused)."""

    @property
    def count(self) -> int:
        return self.offsets.shape[-1] - 1

    @property
    def nnz(self) -> int:
        return self.columns.shape[-1]

    @property
    def slots(self) -> int:
        """The most partial sums that any matrix of this many rows and entries needs."""
        return self.segments.shape[-1] - self.count + self.cuts.shape[-1]

    @classmethod
    def build(cls, offsets: np.ndarray, columns: np.ndarray, width: int, permutation: np.ndarray | None = None) -> Self:
        """Plan the segments for valid `offsets` [rows + 1] and `columns` [nnz] below `width`, on the host."""
        lengths, nnz = np.diff(offsets), len(columns)
        limit = segment_limit(len(lengths), nnz)
        pieces = np.maximum(-(-lengths // limit), 1)
        row = np.repeat(np.arange(len(lengths)), pieces)
        first_segment = np.cumsum(pieces) - pieces
        start = offsets[row] + (np.arange(len(row)) - first_segment[row]) * limit
        length = np.minimum(offsets[row + 1] - start, limit)
        partial = pieces[row] > 1
        slot = np.where(partial, np.cumsum(partial) - 1, -1)

        segments = np.tile(np.array([[-1], [0], [0], [-1]], np.int32), len(lengths) + nnz // limit)
        segments[:, : len(row)] = np.stack([row, start, length, slot])[:, np.argsort(-length, kind="stable")]
        cut = np.flatnonzero(pieces > 1)
        cuts = np.zeros((3, max(nnz // limit, 1)), np.int32)  # Orbax cannot save an empty array.
        cuts[:, : len(cut)] = cut, slot[first_segment[cut]], pieces[cut]
        places = None if permutation is None else smallest_indices(permutation, len(lengths))
        arrays: Any = offsets.astype(np.int32), smallest_indices(columns, width), places, segments, cuts
        return cls(*arrays)


def smallest_indices(indices: np.ndarray, side: int) -> Any:
    """Cast `indices` to the smallest type that can count along a side of this length."""
    return indices.astype(np.uint16 if side <= NARROW else np.int32)


def whole_place(low_bits: Array, row_start: Array) -> Array:
    """Recover a place in `values` from its low 16 bits and the start of its row, which is at most 2^16 long."""
    return row_start + ((low_bits - row_start) & (NARROW - 1))


def segment_limit(rows: int, nnz: int) -> int:
    """Return the longest segment: twice the mean row, so that even rows stay whole, but shorter if the rows are few."""
    return max(64, 2 * -(-nnz // max(rows, 1024)))


def can_densify(shape: Sequence[int]) -> bool:
    return math.prod(shape) <= MAX_DENSE_ELEMENTS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bitmap:
    """The matrix flattened row by row, 32 elements to a word, the lowest bit first."""

    words: Array | None
    """`[words]`, int32: a bit is set where the matrix has an entry."""
    starts: Array | None
    """`[words]`, int32: how many entries come before each word."""

    @classmethod
    def build(cls, rows: np.ndarray, columns: np.ndarray, shape: Sequence[int]) -> Self | None:
        """Build the bitmap of distinct entries at `rows` [nnz] and `columns` [nnz], on the host.

        Below `MIN_DENSITY` there is none. Where stored patterns may have one, it is a bitmap without arrays in place
        of `None`, since Orbax restores only into the structure that it saved.
        """
        size = math.prod(shape)
        if not can_densify(shape) or size > max(128 * len(rows), 2**20):
            return None
        if len(rows) < MIN_DENSITY * size:
            return cls(None, None)
        word, bit = np.divmod(rows * shape[1] + columns, WORD)
        words: Any = np.bincount(word, np.ldexp(1.0, bit), -(-size // WORD)).astype(np.uint32)
        counts = np.bitwise_count(words).astype(np.int32)
        starts: Any = np.cumsum(counts, dtype=np.int32) - counts
        return cls(words.view(np.int32), starts)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """What the kernels read of a `CSRPattern`."""

    narrow_rows: Array
    by_row: Rows
    by_column: Rows
    bitmap: Bitmap | None

    @property
    def rows(self) -> Array:
        """`[nnz]`, int32: each entry's row."""
        return self.narrow_rows.astype(np.int32)

    @property
    def columns(self) -> Array:
        """`[nnz]`, int32: each entry's column."""
        return self.by_row.columns.astype(np.int32)

    @property
    def shape(self) -> tuple[int, int]:
        return self.by_row.count, self.by_column.count

    @property
    def nnz(self) -> int:
        return self.by_row.nnz

    @property
    def density(self) -> float:
        return self.nnz / (self.shape[0] * self.shape[1])
