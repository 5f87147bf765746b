"""The elementwise rule that the `map_active` kernels fuse."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array


class RowRule(NamedTuple):
    """An elementwise update of the pool and of the matching rows of some full-size arrays.

    `apply(pooled, rows, coefficients)` gets a piece of the pool, the same piece of each array, and the chunk's
    coefficients. It returns the pool's new values, and new values for the first `written` arrays.
    """

    apply: Callable[[Array, Sequence[Array], Sequence[Array]], tuple[Array, Sequence[Array]]]
    written: int
    writes_pool: bool


LayerArrays = list[list[Array]]
"""One layer's share of the arrays: those shaped like its weight, then, if it has a bias, those shaped like that."""
