"""Copying rows by their numbers."""

from jax import Array


def take_rows(x: Array, indices: Array) -> Array:
    """Return `x[indices]`, with zeros for an index past the last row."""
    return x.at[indices].get(mode="fill", fill_value=0)
