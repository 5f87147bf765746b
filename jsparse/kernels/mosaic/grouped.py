"""Grouped matmuls for Hopper cards; `kernels/xla/grouped.py` describes the arguments.

Each tile of rows reads its owner's matrix where that lies. A tile without an owner takes no steps, and gives zeros.
The rows are bfloat16, and a tile's height is a multiple of `ATOM`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jsparse.kernels import dispatch
from jsparse.kernels.choice import ATOM
from jsparse.kernels.mosaic.launch import Ref, launch, one_by_one, plain_refs_only, store_transposed, warpgroup
from jsparse.kernels.mosaic.pipeline import (
    Job,
    Ring,
    blocks,
    divide,
    fit_columns,
    pad_to_blocks,
    ring_memory,
    run_jobs,
    swizzled,
)
from jsparse.kernels.xla import grouped as xla

_WIDEST = 256  # The most columns of a wgmma.
_SLICE = 8  # An accumulator can be cut at multiples of this.


def matmul(
    x: Array, weight: Array, scale: Array | None, owners: Array, groups: int, *, transposed: bool = False
) -> Array:
    if weight.shape[1] % ATOM or len(weight) // groups % ATOM:  # Such as a LoRA factor, which is cheap to gather.
        return xla.matmul(x, weight, scale, owners, groups, transposed=transposed)
    options = {"groups": groups, "transposed": transposed}
    if scale is None:
        return one_by_one(matmul_with_tiles, **options, **_tiles("matmul"))(x, weight.astype(x.dtype), owners)
    multiply = one_by_one(widening_matmul_with_tiles, **options, **_tiles("widening_matmul"))
    if not scale.ndim:
        return multiply(x, weight, scale, owners)
    by_row, one = scale.reshape(groups, 1, -1).at[owners].get(mode="clip").astype(x.dtype), jnp.float32(1)
    return multiply(x * by_row, weight, one, owners) if transposed else multiply(x, weight, one, owners) * by_row


def weight_gradient(g: Array, x: Array, owners: Array, groups: int, dtype: DTypeLike) -> Array:
    n_out, n_in = g.shape[-1], x.shape[-1]
    if n_out < ATOM <= n_in:
        return weight_gradient(x, g, owners, groups, dtype).reshape(groups, n_in, n_out).mT.reshape(-1, n_in)
    multiply = one_by_one(dw_with_tiles, groups=groups, dtype=jnp.dtype(dtype), **_tiles("dw"))
    dw = multiply(pad_to_blocks(g, 2), x, owners)
    return dw.reshape(groups, -1, dw.shape[1])[:, :n_out, :n_in].reshape(-1, n_in)


def _tiles(kernel: str) -> dict[str, Any]:
    return dispatch.limit_programs(dispatch.tiles("grouped")[kernel])


@functools.partial(jax.jit, static_argnames=["groups", "transposed", "columns", "programs", "stages"])
def matmul_with_tiles(
    x: Array, weight: Array, owners: Array, *, groups: int, transposed: bool, columns: int, programs: int, stages: int
) -> Array:
    """Multiply by a weight of 16 bits.

    A job is some columns of one tile, with `ATOM` of its rows in each warpgroup. Its result leaves through shared
    memory by TMA, while the next job runs. Jobs that run together share a few tiles and matrices, from L2.
    """
    (tiles, height, depth), n_out = x.shape, len(weight) // groups
    width = weight.shape[1] if transposed else n_out
    multipliers, columns = height // ATOM, fit_columns(columns, width)
    n_jobs = tiles * (width // columns)
    programs = min(programs, n_jobs)
    flipped = not transposed and plain_refs_only()
    form = {"transpose_right": not transposed and not flipped}

    def kernel(x: Ref, weight: Ref, owners: Ref, y: Ref, ring: Ring, results: Ref) -> None:
        def describe(job: Array) -> Job:
            tile, column = divide(job, width // columns)
            owner = owners[tile]

            def copy_right(step: Array, *to: Ref) -> None:
                if transposed:
                    at = blocks(owner * (n_out // ATOM) + step), blocks(column, columns)
                else:
                    at = blocks(owner * (n_out // columns) + column, columns), blocks(step)
                plgpu.copy_gmem_to_smem(weight.at[at[::-1] if flipped else at], *to)

            def finish(total: Array) -> None:
                result = results.at[warpgroup()]
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                result[...] = total.astype(y.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(result, y.at[blocks(tile * multipliers + warpgroup()), blocks(column, columns)])

            def left(step: Array, i: int) -> Ref:
                return x.at[blocks(tile * multipliers + i), blocks(step)]

            return Job(jnp.int32(0), _steps(owner, groups, depth), left, copy_right, finish)

        run_jobs(ring, describe, n_jobs, programs, **form)
        plgpu.wait_smem_to_gmem(0)

    (y,) = launch(
        kernel,
        [x.reshape(-1, depth), weight.T if flipped else weight, owners],
        [jax.ShapeDtypeStruct((tiles * height, width), x.dtype)],
        programs=programs,
        warpgroups=multipliers + 1,
        shared=[
            ring_memory(multipliers, columns, stages, x.dtype, **form),
            swizzled((multipliers, ATOM, columns), x.dtype),
        ],
        name="mosaic_grouped_dx" if transposed else "mosaic_grouped_forward",
    )
    return y.reshape(tiles, height, width)


@functools.partial(jax.jit, static_argnames=["groups", "transposed", "columns", "programs", "stages"])
def widening_matmul_with_tiles(
    x: Array,
    weight: Array,
    scale: Array,
    owners: Array,
    *,
    groups: int,
    transposed: bool,
    columns: int,
    programs: int,
    stages: int,
) -> Array:
    """Multiply by a weight of 8 bits, which has one `scale`.

    The jobs are those of `matmul_with_tiles`. But only the left operand of a wgmma can come from registers, so the
    matmul is turned: each warpgroup widens its own `ATOM` columns of the matrix, and multiplies them by the whole tile.
    While one widens, the others keep the tensor cores busy.
    """
    (tiles, height, depth), n_out = x.shape, len(weight) // groups
    width = weight.shape[1] if transposed else n_out
    strips, multipliers = width // ATOM, min(columns, width) // ATOM
    jobs_of_tile = pl.cdiv(strips, multipliers)
    programs, flipped = min(programs, tiles * jobs_of_tile), plain_refs_only()

    def kernel(x: Ref, weight: Ref, scale: Ref, owners: Ref, y: Ref, ring: Ring, results: Ref) -> None:
        def describe(job: Array) -> Job:
            tile, column = divide(job, jobs_of_tile)
            owner, factor = owners[tile], scale[0]

            def left(step: Array, i: int) -> Ref:
                strip = jnp.minimum(column * multipliers + i, strips - 1)
                row, place = (step, strip) if transposed else (strip, step)
                return weight.at[blocks(owner * (n_out // ATOM) + row), blocks(place)]

            def copy_right(step: Array, *to: Ref) -> None:
                at = blocks(tile, height), blocks(step)
                plgpu.copy_gmem_to_smem(x.at[at[::-1] if flipped else at], *to)

            def finish(total: Array) -> None:
                strip, result = column * multipliers + warpgroup(), results.at[warpgroup()]

                @pl.when(strip < strips)
                def _store() -> None:
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    store_transposed(result, (total * factor).astype(y.dtype), add=False)
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(result, y.at[blocks(tile, height), blocks(strip)])

            return Job(jnp.int32(0), _steps(owner, groups, depth), left, copy_right, finish)

        run_jobs(ring, describe, tiles * jobs_of_tile, programs, transpose_left=transposed, transpose_right=not flipped)
        plgpu.wait_smem_to_gmem(0)

    rows = x.reshape(-1, depth)
    ring = ring_memory(multipliers, height, stages, x.dtype, transpose_right=not flipped)
    ring = ring._replace(left=swizzled(ring.left.shape, weight.dtype, ATOM))
    if dispatch.interpreted():
        ring = ring._replace(widened=swizzled((multipliers, ATOM, ATOM), x.dtype))
    (y,) = launch(
        kernel,
        [rows.T if flipped else rows, weight, scale.astype(jnp.float32).reshape(1), owners],
        [jax.ShapeDtypeStruct((tiles * height, width), x.dtype)],
        programs=programs,
        warpgroups=multipliers + 1,
        shared=[ring, swizzled((multipliers, height, ATOM), x.dtype)],
        name="mosaic_grouped_widening_dx" if transposed else "mosaic_grouped_widening_forward",
    )
    return y.reshape(tiles, height, width)


def _steps(owner: Array, groups: int, depth: int) -> Array:
    return lax.select(owner < groups, jnp.int32(depth // ATOM), jnp.int32(0))


@functools.partial(jax.jit, static_argnames=["groups", "dtype", "rows", "programs", "stages"])
def dw_with_tiles(
    g: Array, x: Array, owners: Array, *, groups: int, dtype: DTypeLike, rows: int, programs: int, stages: int
) -> Array:
    """Compute dW, with its columns padded to a multiple of `_SLICE`.

    A job is a few strips of one group's dW, one in each warpgroup, and sums over that group's tiles. A window is
    narrow, so a job mostly takes all of its columns, and `g` is read once. The width of `g` is a multiple of `ATOM`.
    """
    (_, height, n_out), width = g.shape, pl.cdiv(x.shape[-1], _SLICE) * _SLICE
    parts = pl.cdiv(width, _WIDEST)
    columns = pl.cdiv(width, parts * ATOM) * ATOM
    strips, multipliers = n_out // ATOM, min(rows, n_out) // ATOM
    bands = pl.cdiv(strips, multipliers)
    n_jobs = groups * bands * parts
    programs = min(programs, n_jobs)

    def kernel(g: Ref, x: Ref, bounds: Ref, dw: Ref, ring: Ring) -> None:
        def describe(job: Array) -> Job:
            rest, part = divide(job, parts)
            group, band = divide(rest, bands)

            def left(step: Array, i: int) -> Ref:
                return g.at[blocks(step), blocks(jnp.minimum(band * multipliers + i, strips - 1))]

            def copy_right(step: Array, *to: Ref) -> None:
                plgpu.copy_gmem_to_smem(x.at[blocks(step), blocks(part, columns)], *to)

            def finish(total: Array) -> None:
                strip = band * multipliers + warpgroup()

                def store(count: int) -> None:
                    dw[blocks(group * strips + strip), pl.ds(part * columns, count)] = total[:, :count].astype(dtype)

                if parts > 1:
                    pl.when((strip < strips) & (part < parts - 1))(lambda: store(columns))
                pl.when((strip < strips) & (part == parts - 1))(lambda: store(width - (parts - 1) * columns))

            return Job(bounds[group], bounds[group + 1], left, copy_right, finish)

        run_jobs(ring, describe, n_jobs, programs, transpose_left=True)

    x = jnp.pad(x.reshape(-1, x.shape[-1]), ((0, 0), (0, parts * columns - x.shape[-1])))
    bounds = jnp.sum(owners < jnp.arange(groups + 1)[:, None], axis=1, dtype=jnp.int32) * (height // ATOM)
    return launch(
        kernel,
        [g.reshape(-1, n_out), x, bounds],
        [jax.ShapeDtypeStruct((groups * n_out, width), dtype)],
        programs=programs,
        warpgroups=multipliers + 1,
        shared=[ring_memory(multipliers, columns, stages, x.dtype)],
        name="mosaic_grouped_dw",
    )[0]
