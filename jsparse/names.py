"""Leaves of a parameter tree by dotted name, the same for an NNX state and a plain dictionary."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
from jax import Array

Tree = TypeVar("Tree")


def named_leaves(tree: Any) -> dict[str, Array]:
    """The leaves of `tree` under names such as `blocks.0.attn.c_attn.weight`."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def replace_leaves(tree: Tree, leaves: Mapping[str, Any]) -> Tree:
    """`tree` with the named leaves replaced."""
    return jax.tree.map_with_path(lambda path, leaf: leaves.get(_name(path), leaf), tree)


def dotted(*path: Any) -> str:
    """Join the parts of an NNX path into a name."""
    return ".".join(map(str, path))


def _name(path: tuple[Any, ...]) -> str:
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):  # The array inside an `nnx.Variable`.
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator=".")
