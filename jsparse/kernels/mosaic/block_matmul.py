"""y and dX of a block-sparse matrix.

A job is one row of blocks and one tile of tokens. It sums over the row's blocks, so an empty row gives zeros. Its
result leaves through shared memory by TMA, while the next job runs. Neighbouring jobs take the same tokens, from L2,
and the rows longest first. Every other round of jobs is dealt out backwards, which evens out the programs' work.

Each warpgroup multiplies `ATOM` tokens by the whole block. Or the product is `turned`: each multiplies `ATOM` of the
block's rows by all the tokens. That is a wider wgmma, which reads less shared memory, and its result is transposed.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jsparse.kernels.block_operands import Blocks
from jsparse.kernels.choice import ATOM
from jsparse.kernels.mosaic.launch import Ref, launch, plain_refs_only, store_transposed, warpgroup
from jsparse.kernels.mosaic.pipeline import Job, Ring, blocks, fit_columns, ring_memory, run_jobs


@functools.partial(jax.jit, static_argnames=["transpose", "tokens", "turned", "programs", "stages", "dtype"])
def product_with_tiles(
    pattern: Blocks,
    values: Array,
    x: Array,
    *,
    transpose: bool,
    tokens: int,
    turned: bool,
    programs: int,
    stages: int,
    dtype: DTypeLike | None = None,
) -> Array:
    """`values` and `x` hold 16-bit numbers, and the tokens are a multiple of `ATOM`. Small blocks are never turned."""
    rows, size = pattern.by_column if transpose else pattern.by_row, pattern.block_size
    y = jax.ShapeDtypeStruct((len(x), rows.count * size), dtype or x.dtype)
    tokens, depth, turned = fit_columns(tokens, len(x)), min(size, ATOM), turned and size >= ATOM
    multipliers, steps = (size if turned else tokens) // ATOM, size // depth
    n_jobs = rows.count * (len(x) // tokens)
    programs = min(programs, n_jobs)
    lefts, rights = (values.reshape(-1, size), x) if turned else (x, values.reshape(-1, size))
    sum_is_last = turned or not transpose  # In the right operand.
    flipped = sum_is_last and plain_refs_only()
    transposed = {"transpose_right": sum_is_last and not flipped}

    def kernel(lefts: Ref, rights: Ref, spans: Ref, columns: Ref, *rest: Any) -> None:
        *permutation, y, ring, results = rest

        def describe(job: Array) -> Job:
            tile, rank = _divide(_back_and_forth(job, n_jobs, programs), rows.count)
            row, first, length = (spans[field, rank] for field in range(3))

            def inputs(step: Array, token: Any) -> tuple[Any, Any]:
                entry, part = _divide(step, steps)
                return token, blocks(columns[entry] * steps + part, depth)

            def weights(step: Array, first_output: int, outputs: int) -> tuple[Any, Any]:
                entry, part = _divide(step, steps)
                if transpose:
                    return blocks(permutation[0][entry] * steps + part, depth), pl.ds(first_output, outputs)
                return pl.ds(entry * size + first_output, outputs), blocks(part, depth)

            def left(step: Array, i: int) -> Ref:
                at = weights(step, i * ATOM, ATOM) if turned else inputs(step, blocks(tile * multipliers + i))
                return lefts.at[at]

            def copy_right(step: Array, *to: Ref) -> None:
                at = inputs(step, blocks(tile, tokens)) if turned else weights(step, 0, size)
                plgpu.copy_gmem_to_smem(rights.at[at[::-1] if flipped else at], *to)

            def finish(total: Array) -> None:
                me, result = warpgroup(), results.at[warpgroup()]
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                if turned:
                    store_transposed(result, total.astype(y.dtype), add=False)
                    place = blocks(tile, tokens), blocks(row * multipliers + me)
                else:
                    result[...] = total.astype(y.dtype)
                    place = blocks(tile * multipliers + me), blocks(row, size)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(result, y.at[place])

            return Job(first * steps, (first + length) * steps, left, copy_right, finish)

        run_jobs(ring, describe, n_jobs, programs, transpose_left=turned and transpose, **transposed)
        plgpu.wait_smem_to_gmem(0)

    ring = ring_memory(multipliers, tokens if turned else size, stages, x.dtype, **transposed)
    if size < ATOM:
        ring = narrow_ring(ring, (stages, multipliers, ATOM, size), (stages, size, size))
    results = swizzled_by((multipliers, *((tokens, ATOM) if turned else (ATOM, size))), y.dtype, size)
    return launch(
        kernel,
        [lefts, rights.T if flipped else rights, *jax.tree.leaves(rows)],
        [y],
        programs=programs,
        warpgroups=multipliers + 1,
        shared=[ring, results],
        name="mosaic_block_dx" if transpose else "mosaic_block_forward",
    )[0]


def narrow_ring(ring: Ring, left: tuple[int, ...], right: tuple[int, ...]) -> Ring:
    """`ring` with operands of these shapes. wgmma wants one swizzle for both, and the right one's width sets it."""
    dtype, width = ring.left.dtype, right[-1]
    return ring._replace(left=swizzled_by(left, dtype, width), right=swizzled_by(right, dtype, width))


def swizzled_by(shape: tuple[int, ...], dtype: DTypeLike, width: int) -> Any:
    """Shared memory in the order that TMA writes and wgmma reads, with a swizzle of at most `width` numbers."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(width * itemsize, 128)
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


def _back_and_forth(job: Array, n_jobs: int, programs: int) -> Array:
    turn, place = _divide(job, programs)
    backwards = jnp.minimum((turn + 1) * programs, n_jobs) - 1 - place
    return lax.select(_divide(turn, 2)[1] == 1, backwards, job)


def _divide(number: Array, by: int) -> tuple[Array, Array]:
    return lax.div(number, jnp.int32(by)), lax.rem(number, jnp.int32(by))
