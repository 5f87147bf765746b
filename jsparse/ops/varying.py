"""Types under `shard_map`, for functions with their own differentiation rules."""

from jsparse.kernels.varying import Tree, varying_axes, varying_over

__all__ = ["like_varying", "varying_axes", "varying_over"]


def like_varying(tree: Tree) -> Tree:
    """Make all arrays vary over the same axes, as the arguments of a `custom_vjp` must for their cotangents to fit."""
    return varying_over(tree, varying_axes(tree))
