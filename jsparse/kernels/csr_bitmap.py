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


def can_densify(shape: Sequence[int]) -> bool:
    return math.prod(shape) <= MAX_DENSE_ELEMENTS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bitmap:
    """The matrix flattened row by row, 32 elements to a word, the lowest bit first."""

    words: Array
    """`[words]`, int32: a bit is set where the matrix has an entry."""
    starts: Array
    """`[words]`, int32: how many entries come before each word."""

    @classmethod
    def build(cls, rows: np.ndarray, columns: np.ndarray, shape: Sequence[int]) -> Self | None:
        """The bitmap of distinct entries at `rows` [nnz] and `columns` [nnz], on the host.

        It is `None` for a large matrix with fewer than 1 entry in 128 elements, so that a pattern's memory stays
        proportional to its entries. The sparse method is the faster one there anyway.
        """
        size = math.prod(shape)
        if not can_densify(shape) or size > max(128 * len(rows), 2**20):
            return None
        word, bit = np.divmod(rows * shape[1] + columns, WORD)
        words: Any = np.bincount(word, np.ldexp(1.0, bit), -(-size // WORD)).astype(np.uint32)
        counts = np.bitwise_count(words).astype(np.int32)
        starts: Any = np.cumsum(counts, dtype=np.int32) - counts
        return cls(words.view(np.int32), starts)
