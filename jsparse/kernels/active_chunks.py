"""A selection of chunks as the kernels read it."""

from typing import NamedTuple

from jax import Array


class ActiveChunks(NamedTuple):
    """The layer is data too, so layers of one shape share one compiled kernel."""

    ids: Array
    """int32 `[chunks]`: the active chunks in rising order, then filler."""
    table: Array
    """int32 `[layers, 4]`: a layer's first place in `ids`, its count there, its first line, and its first chunk."""
    layers: Array
    """int32 `[n]`: the rows of `table` that this call is about."""
