"""The types of a kernel's results under `shard_map`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array


def varying_axes(tree: Any) -> frozenset[str]:
    """The mesh axes over which any array in `tree` varies."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in jax.tree.leaves(tree)))


def result_types(inputs: Sequence[Array], outputs: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """The shapes and dtypes of `outputs`, varying over every mesh axis that an input varies over."""
    manual = jax.sharding.ManualAxisType(varying=varying_axes(inputs))
    return [jax.ShapeDtypeStruct(out.shape, out.dtype, manual_axis_type=manual) for out in outputs]
