"""Block-sparse matmuls for Hopper cards; `kernels/xla/block.py` describes the arguments.

TMA and wgmma take 16-bit operands, and tokens in multiples of `ATOM`. Anything else is first copied into that form,
which is right but slow, so the dispatch comes here with it only when the caller named this back end.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jsparse.kernels.block_operands import Blocks
from jsparse.kernels.choice import ATOM, block_tiles
from jsparse.kernels.mosaic.launch import Ref, launch, one_by_one, plain_refs_only, store_transposed, warpgroup
from jsparse.kernels.mosaic.pipeline import (
    LEFT_TERMS,
    RIGHT_TERMS,
    Job,
    Ring,
    best_splits,
    bfloat16_terms,
    blocks,
    divide,
    fit_columns,
    pad_to_blocks,
    ring_memory,
    run_jobs,
    swizzled,
)


def matmul(pattern: Blocks, values: Array, x: Array, *, transpose: bool = False) -> Array:
    tiles = block_tiles("mosaic", "dx" if transpose else "forward", pattern.block_size, x.dtype)
    multiply, padded = one_by_one(matmul_with_tiles, transpose=transpose, dtype=x.dtype, **tiles), pad_to_blocks(x, 0)
    if x.dtype != jnp.float32:
        return multiply(pattern, values, padded)[: len(x)]
    terms = bfloat16_terms(values[None], RIGHT_TERMS, axis=0), bfloat16_terms(padded[None], LEFT_TERMS, axis=0)
    return lax.map(lambda pair: multiply(pattern, *pair), terms).sum(0)[: len(x)]


def sampled(pattern: Blocks, dy: Array, x: Array) -> Array:
    tiles = block_tiles("mosaic", "dw", pattern.block_size, x.dtype)
    dy = pad_to_blocks(bfloat16_terms(dy, LEFT_TERMS, axis=0), 0, 1)
    x = pad_to_blocks(bfloat16_terms(x, RIGHT_TERMS, axis=0), 0)
    return one_by_one(sampled_with_tiles, **tiles)(pattern, dy, x)


@functools.partial(jax.jit, static_argnames=["transpose", "tokens", "turned", "programs", "stages", "dtype"])
def matmul_with_tiles(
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
    """Compute y, or with `transpose` dX.

    A job is one row of blocks and one tile of tokens. It sums over the row's blocks, so an empty row gives zeros. Its
    result leaves through shared memory by TMA, while the next job runs. Neighbouring jobs take the same tokens, from
    L2, and the rows longest first. Every other round of jobs is dealt out backwards, which evens out the programs'
    work.

    Each warpgroup multiplies `ATOM` tokens by the whole block. Or the matmul is `turned`: each multiplies `ATOM` of
    the block's rows by all the tokens. That is a wider wgmma, which reads less shared memory, and its result is
    transposed.

    `values` and `x` hold 16-bit numbers, and the tokens are a multiple of `ATOM`. Small blocks are never turned.
    """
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
            tile, rank = divide(_back_and_forth(job, n_jobs, programs), rows.count)
            row, first, length = (spans[field, rank] for field in range(3))

            def inputs(step: Array, token: Any) -> tuple[Any, Any]:
                entry, part = divide(step, steps)
                return token, blocks(columns[entry] * steps + part, depth)

            def weights(step: Array, first_output: int, outputs: int) -> tuple[Any, Any]:
                entry, part = divide(step, steps)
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
        ring = _narrow_ring(ring, (stages, multipliers, ATOM, size), (stages, size, size))
    results = swizzled((multipliers, *((tokens, ATOM) if turned else (ATOM, size))), y.dtype, size)
    return launch(
        kernel,
        [lefts, rights.T if flipped else rights, *jax.tree.leaves(rows)],
        [y],
        programs=programs,
        warpgroups=multipliers + 1,
        shared=[ring, results],
        name="mosaic_block_dx" if transpose else "mosaic_block_forward",
    )[0]


def _back_and_forth(job: Array, n_jobs: int, programs: int) -> Array:
    turn, place = divide(job, programs)
    backwards = jnp.minimum((turn + 1) * programs, n_jobs) - 1 - place
    return lax.select(divide(turn, 2)[1] == 1, backwards, job)


@functools.partial(jax.jit, static_argnames=["programs", "stages"])
def sampled_with_tiles(pattern: Blocks, dy: Array, x: Array, *, programs: int, stages: int) -> Array:
    """Compute dW.

    A job is one block, with `ATOM` of its rows in each warpgroup, and sums over the tokens. Jobs are equally long
    whatever the pattern, and those that run together read the same tokens, from L2. The blocks that are left for the
    last round may be too few for the programs, so their tokens are split, and XLA adds the shares in a fixed order.

    A wgmma has no fewer than `ATOM` rows. A smaller block is computed with its neighbours above and below, and cut out.

    `dy` and `x` hold 16-bit numbers. The tokens and the width of `dy` are multiples of `ATOM`.
    """
    size, count, steps = pattern.block_size, pattern.n_blocks, len(x) // ATOM
    height = max(size, ATOM)
    multipliers, last_round = height // ATOM, count % programs
    splits = int(best_splits(np.array([last_round]), height, size, steps, programs)[0])
    n_split = last_round if splits > 1 else 0
    n_whole, n_jobs = count - n_split, count + n_split * (splits - 1)
    programs = min(programs, n_jobs)

    def kernel(dy: Ref, x: Ref, rows: Ref, columns: Ref, dw: Ref, *rest: Any) -> None:
        *shares, ring = rest

        def describe(job: Array) -> Job:
            block, first, last = job, jnp.int32(0), jnp.int32(steps)
            if n_split:
                whole, share = job < n_whole, jnp.maximum(job - n_whole, 0)
                split = lax.div(share, jnp.int32(n_split))
                block = lax.select(whole, job, job - split * n_split)
                first = lax.div(split * steps, jnp.int32(splits))
                last = lax.select(whole, last, lax.div((split + 1) * steps, jnp.int32(splits)))
            strip, column = lax.div(rows[block] * size, jnp.int32(ATOM)), columns[block]

            def copy_right(step: Array, *to: Ref) -> None:
                plgpu.copy_gmem_to_smem(x.at[blocks(step), blocks(column, size)], *to)

            def finish(total: Array) -> None:
                def store(target: Ref, place: Array) -> None:
                    target[blocks(place * multipliers + warpgroup())] = total

                pl.when(job < n_whole)(lambda: store(dw, job))
                if n_split:
                    pl.when(job >= n_whole)(lambda: store(shares[0], job - n_whole))

            return Job(first, last, lambda step, i: dy.at[blocks(step), blocks(strip + i)], copy_right, finish)

        run_jobs(ring, describe, n_jobs, programs, transpose_left=True)

    ring = ring_memory(multipliers, size, stages, x.dtype)
    dw, *shares = launch(
        kernel,
        [dy, x, pattern.rows, pattern.columns],
        [jax.ShapeDtypeStruct((n * height, size), jnp.float32) for n in (count, n_split * splits) if n],
        programs=programs,
        warpgroups=multipliers + 1,
        shared=[_narrow_ring(ring, ring.left.shape, ring.right.shape)],
        name="mosaic_block_dw",
    )
    if n_split:
        dw = lax.dynamic_update_slice_in_dim(dw, shares[0].reshape(splits, -1, size).sum(0), n_whole * height, 0)
    dw = dw.reshape(count, height // size, size, size)
    return dw[:, 0] if height == size else dw[np.arange(count), pattern.rows % (height // size)]


def _narrow_ring(ring: Ring, left: tuple[int, ...], right: tuple[int, ...]) -> Ring:
    """Give `ring` operands of these shapes. wgmma wants one swizzle for both, and the right one's width sets it."""
    dtype, width = ring.left.dtype, right[-1]
    return ring._replace(left=swizzled(left, dtype, width), right=swizzled(right, dtype, width))
