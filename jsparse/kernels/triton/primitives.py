"""What the Triton kernels share: the launch, and the spans, masks and loads of a tile."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.array_types import sum_dtype, varying_axes
from jsparse.kernels.dispatch import interpreted

Ref = Any
MIN_DOT = 16


def launch(
    kernel: Callable[..., None],
    inputs: Sequence[Array],
    outputs: Sequence[Any],
    *,
    grid: tuple[int, ...],
    name: str,
    warps: int = 4,
    stages: int = 1,
    in_place: Mapping[int, int] | None = None,
) -> list[Array]:
    """Run `kernel(*input_refs, *output_refs)` over `grid`; every program sees whole arrays.

    `outputs` need only a shape and a dtype. `in_place` maps an input's position to the output that takes its memory.
    Under `shard_map` the outputs vary over every mesh axis that an input varies over.
    """
    manual = jax.sharding.ManualAxisType(varying=varying_axes(inputs))
    return pl.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(out.shape, out.dtype, manual_axis_type=manual) for out in outputs],
        grid=grid,
        input_output_aliases=dict(in_place or {}),
        compiler_params=plt.CompilerParams(num_warps=warps, num_stages=stages),
        interpret=interpreted(),
        name=name,
    )(*inputs)


def fit(tile: int, extent: int) -> int:
    return min(tile, max(MIN_DOT, pl.next_power_of_2(extent)))


def span(index: Array | int, length: int) -> Array:
    return index * length + jnp.arange(length, dtype=jnp.int32)


def ceil_div(a: Array, b: int) -> Array:
    return lax.div(a + (b - 1), jnp.int32(b))


def inside(indices: Array, extent: int) -> Array | None:
    """Return the mask of a span at an array's edge, or `None` where the tiles fit exactly."""
    return None if extent % len(indices) == 0 else indices < extent


def both(row_mask: Array | None, column_mask: Array | None, shape: tuple[int, ...]) -> Any:
    masks = [lax.broadcast_in_dim(m, shape, (axis,)) for axis, m in enumerate([row_mask, column_mask]) if m is not None]
    return functools.reduce(jnp.logical_and, masks) if masks else None


def load(ref: Ref, rows: Array, columns: Array, row_mask: Array | None, column_mask: Array | None) -> Array:
    mask = both(row_mask, column_mask, (len(rows), len(columns)))
    return plt.load(ref.at[rows[:, None], columns[None, :]], mask=mask, other=None if mask is None else 0)


def dot(left: Array, right: Array, *, over: int) -> Array:
    return lax.dot_general(left, right, (((over,), (0,)), ((), ())), preferred_element_type=sum_dtype(left))
