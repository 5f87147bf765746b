"""The launch that all Triton kernels share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.array_types import varying_axes
from jsparse.kernels.dispatch import interpreted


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
