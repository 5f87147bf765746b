"""The types of arrays: in which dtype sums are taken, and over which mesh axes an array varies under `shard_map`."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Tree = TypeVar("Tree")


def varying_axes(tree: Any) -> frozenset[str]:
    """Return the mesh axes over which any array in `tree` varies."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(tree)))


def varying_over(tree: Tree, axes: Iterable[str]) -> Tree:
    """Mark every array as varying over `axes`. This moves no data; its transpose sums over those axes."""

    def cast(array: Array) -> Array:
        missing = tuple(sorted(set(axes) - varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def like_varying(tree: Tree) -> Tree:
    """Make all arrays vary over the same axes, as the arguments of a `custom_vjp` must for their cotangents to fit."""
    return varying_over(tree, varying_axes(tree))


def sum_dtype(*arrays: Array) -> np.dtype:
    """Return the type in which sums over these arrays are taken: float32, unless one of them is wider."""
    return jnp.result_type(jnp.float32, *(array.dtype for array in arrays if array.dtype.itemsize > 1))
