"""The launch that all Mosaic kernels share, and all that differs between JAX's versions or in their interpreters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jsparse.kernels.array_types import varying_axes, varying_over
from jsparse.kernels.dispatch import interpreted
from jsparse.kernels.jax_private import InterpretGPUParams, check_vma, mpmd_map

Ref = Any
INTERPRETER = InterpretGPUParams()
_OLD_JAX = jax.__version_info__ < (0, 11)


def launch(
    kernel: Callable[..., None],
    inputs: Sequence[Array],
    outputs: Sequence[Any],
    *,
    programs: int,
    name: str,
    warpgroups: int = 1,
    shared: Sequence[Any] = (),
    in_place: Mapping[int, int] | None = None,
    approximate: bool = False,
) -> list[Array]:
    """Run `kernel(*input_refs, *output_refs, *shared_refs)` in each warpgroup of each program, on whole arrays.

    `outputs` need only a shape and a dtype. `in_place` maps an input's position to the output that takes its memory.
    `approximate` lets the card's own instructions compute functions such as tanh.
    """
    if interpreted() and jax.sharding.get_abstract_mesh().size > 1:  # The devices would trip each other's checks.
        raise ValueError("without a GPU, implementation 'mosaic' runs on one device only; use one, or leave it out")
    mesh = plgpu.Mesh(grid=(programs,), grid_names=("program",), num_threads=warpgroups, thread_name="warpgroup")

    def body(*refs: Ref) -> None:
        pl.run_scoped(functools.partial(kernel, *refs), *shared, collective_axes="warpgroup")

    # `plgpu.kernel` makes the same call, but works in place only on a `Ref`, which it refuses under `shard_map`.
    with check_vma(False):
        results: list[Array] = mpmd_map(
            [(mesh, body)],
            [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs],
            input_output_aliases=dict(in_place or {}),
            compiler_params=plgpu.CompilerParams(
                approx_math=approximate, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
            interpret=INTERPRETER if interpreted() else False,
            name=name,
        )(*inputs)
    return varying_over(results, varying_axes(inputs))


def one_by_one(kernel: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Under `vmap`, launch `kernel` once for each example."""
    return jax.custom_batching.sequential_vmap(functools.partial(kernel, **settings))


def program() -> Array:
    return lax.axis_index("program")


def warpgroup() -> Array:
    return lax.axis_index("warpgroup")


def plain_refs_only() -> bool:
    """Tell whether the kernel will run in JAX 0.10's interpreter, which knows neither layouts nor transposed refs."""
    return _OLD_JAX and interpreted()


def load(ref: Ref, layout: Any) -> Array:
    """Read memory into registers that lie as `layout` says."""
    if plain_refs_only():
        return ref[...]
    index = [()] if _OLD_JAX else []
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def load_transposed(ref: Ref) -> Array:
    """Read the transpose of a block, in pairs that are neighbours in memory."""
    return ref[...].T if plain_refs_only() else load(ref.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED)


def laid_out(values: Array, layout: Any) -> Array:
    return values if plain_refs_only() else plgpu.layout_cast(values, layout)


def store_transposed(ref: Ref, values: Array, *, add: bool) -> None:
    """Store or `add` the transpose of a piece of an accumulator. Neighbouring threads swap, then write pairs."""
    if plain_refs_only():
        ref[...] = values.T + ref[...] if add else values.T
        return
    ref, layout = ref.transpose((1, 0)), plgpu.Layout.WGMMA_TRANSPOSED
    values = plgpu.layout_cast(values, layout)
    ref[...] = values + load(ref, layout) if add else values
