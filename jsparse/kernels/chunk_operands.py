"""What the chunk kernels are given: the active chunks, and the elementwise update that `map_active` fuses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax import Array


class RowUpdate(NamedTuple):
    """An elementwise update of the pool and of the matching rows of some full-size arrays.

    `apply(pooled, rows, coefficients)` gets a piece of the pool, the same piece of each array, and the chunk's
    coefficients. It returns the pool's new values, and new values for the first `written` arrays.
    """

    apply: Callable[[Array, Sequence[Array], Sequence[Array]], tuple[Array, Sequence[Array]]]
    written: int
    writes_pool: bool


LayerArrays = list[list[Array]]
"""One layer's share of the arrays: those shaped like its weight, then, if it has a bias, those shaped like that."""


class ActiveChunks(NamedTuple):
    """The layer is data too, so layers of one shape share one compiled kernel."""

    ids: Array
    """int32 `[chunks]`: the active chunks in rising order, then filler."""
    table: Array
    """int32 `[layers, 4]`: a layer's first place in `ids`, its count there, its first line, and its first chunk."""
    layers: Array
    """int32 `[n]`: the rows of `table` that this call is about."""
