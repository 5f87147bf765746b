"""A pattern as one bit for each element of the dense matrix, from which the dense method finds an element's value."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax import Array

# The dense method holds the matrix and its float32 gradient: at this size, up to 2 GiB.
MAX_DENSE_ELEMENTS = 2**28
WORD = 32
# Below this density a bitmap would take over 1.7 bytes an entry, and a gather by index beats a pass over the matrix.
MIN_DENSITY = 0.15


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
        """The bitmap of distinct entries at `rows` [nnz] and `columns` [nnz], on the host.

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
