"""Types under `shard_map`, where an array is either the same on all devices of a mesh axis or varies over it."""

from collections.abc import Iterable
from typing import TypeVar

import jax
from jax import Array

from jsparse.kernels.varying import varying_axes as varying_axes

Tree = TypeVar("Tree")


def varying_over(tree: Tree, axes: Iterable[str]) -> Tree:
    """Mark every array as varying over `axes`. This moves no data; its transpose sums over those axes."""

    def cast(array: Array) -> Array:
        missing = tuple(sorted(set(axes) - varying_axes(array)))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, tree)


def like_varying(tree: Tree) -> Tree:
    """Make all arrays vary over the same axes, as the arguments of a `custom_vjp` must for their cotangents to fit."""
    return varying_over(tree, varying_axes(tree))
