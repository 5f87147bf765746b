"""Chunk kernels for Hopper cards; `kernels/xla/chunk.py` describes the arguments.

TMA and wgmma take 16-bit operands in whole blocks. Anything else is first copied into that form, which is right but
slow, so the dispatch comes here with it only when the caller named this back end.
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

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.choice import ATOM, Problem, mosaic_tiles
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.kernels.mosaic.launch import Ref, launch, load, one_by_one, program, store_transposed, warpgroup
from jsparse.kernels.mosaic.pipeline import (
    LEFT_TERMS,
    RIGHT_TERMS,
    SUM_LOADS,
    Job,
    Ring,
    best_splits,
    bfloat16_terms,
    blocks,
    fit_columns,
    pad_to_blocks,
    ring_memory,
    run_jobs,
    swizzled,
)

_SUM_NUMBERS, _SUM_WAVES = 2048, 4  # The size of a job of the kernel that adds shares, and its programs on a core.
_ONES = 8  # The narrowest slice of an accumulator. Its columns are all db.
_ONE_A_ROW = plgpu.Layout.WGMMA.reduce(1)


class _Strips:
    """A layer's active rows, cut into strips of `ATOM`, as a kernel reads them from the selection."""

    def __init__(self, chunks: ActiveChunks, chunk_size: int) -> None:
        layer = chunks.layers[0]
        self.first, self.chunks, self.start, self.offset = (chunks.table[layer, field] for field in range(4))
        self.ids, self.per_chunk = chunks.ids, jnp.int32(chunk_size // ATOM)
        self.count = self.chunks * self.per_chunk

    def slot(self, strip: Array) -> Array:
        """Return the place of a strip's chunk among the layer's active ones."""
        return lax.div(strip, self.per_chunk)

    def lanes(self, strip: Array) -> Any:
        return blocks(lax.rem(strip, self.per_chunk))

    def rows(self, strip: Array) -> Any:
        chunk = self.ids[self.first + self.slot(strip)] - self.offset
        return blocks(chunk * self.per_chunk + lax.rem(strip, self.per_chunk))


def accumulate_dw(pool: Array, g: Array, x: Array, chunks: ActiveChunks, *, bias: bool) -> Array:
    size = pool.shape[1]
    problem = _checked(Problem(len(g), g.shape[1], x.shape[1], size, x.dtype, pool.dtype))
    matmul = functools.partial(dw_with_tiles, **mosaic_tiles("dw", problem))
    if problem._replace(tokens=ATOM).suits_mosaic:
        return one_by_one(matmul, bias=bias)(pool, pad_to_blocks(g, 0), pad_to_blocks(x, 0), chunks)

    x = jnp.pad(x, ((0, 0), (0, int(bias))), constant_values=1)
    n_chunks, lines = g.shape[1] // size, x.shape[1]
    x = pad_to_blocks(bfloat16_terms(x, RIGHT_TERMS, axis=0), 0, 1)
    g = pad_to_blocks(bfloat16_terms(g, LEFT_TERMS, axis=0).reshape(-1, n_chunks, size), 0, 2).reshape(len(x), -1)
    sums = jnp.zeros_like(pool, shape=(n_chunks * x.shape[1], g.shape[1] // n_chunks))
    sums = one_by_one(matmul, bias=False)(sums, g, x, chunks._replace(table=chunks.table.at[:, 2].set(0)))
    sums = sums.reshape(n_chunks, x.shape[1], -1)[:, :lines, :size].reshape(-1, size)
    # After the active chunks come zeros, which change nothing where they land.
    return pool.at[chunks.table[chunks.layers[0], 2] + jnp.arange(len(sums))].add(sums, mode="drop")


def sparse_dx(g: Array, weight: Array, chunks: ActiveChunks, *, chunk_size: int) -> Array:
    (tokens, n_out), width = g.shape, weight.shape[1]
    problem = _checked(Problem(tokens, n_out, width, chunk_size, g.dtype, sum_dtype(g)))
    left = pad_to_blocks(bfloat16_terms(g.reshape(tokens, -1, chunk_size), LEFT_TERMS, axis=2), 0, 2)
    right = pad_to_blocks(bfloat16_terms(weight.reshape(-1, chunk_size, width), RIGHT_TERMS, axis=1), 1, 2)
    matmul = one_by_one(dx_with_tiles, chunk_size=left.shape[2], dtype=g.dtype, **mosaic_tiles("dx", problem))
    return matmul(left.reshape(len(left), -1), right.reshape(-1, right.shape[2]), chunks)[:tokens, :width]


def _checked(problem: Problem) -> Problem:
    for dtype in (problem.dtype, problem.sum_dtype):
        if dtype.name not in ("bfloat16", "float16", "float32"):
            raise ValueError(f"implementation 'mosaic' cannot multiply {dtype.name}; use float32, or leave it out")
    return problem


@functools.partial(jax.jit, static_argnames=["bias", "rows", "columns", "programs", "stages"])
def dw_with_tiles(
    pool: Array,
    g: Array,
    x: Array,
    chunks: ActiveChunks,
    *,
    bias: bool,
    rows: int,
    columns: int,
    programs: int,
    stages: int,
) -> Array:
    """Add dW and db of the active chunks to the pool.

    A job multiplies a few strips of `g`, one in each warpgroup, by one tile of `x`, over a share of the tokens. After
    the last tile of `x` comes a tile of ones, which gives db. Neighbouring jobs read the same tokens, from L2.

    Few active chunks give few tiles, so the tokens are split until every program has a job. Each share then leaves a
    copy of the layer's part of the pool in scratch memory, and a second kernel adds them in a fixed order.

    `g` and `x` hold 16-bit numbers. Their sizes, and the chunk size, are multiples of `ATOM`.
    """
    (n_tokens, width), size = x.shape, pool.shape[1]
    multipliers, columns, lines = min(rows, g.shape[1]) // ATOM, fit_columns(columns, width), width + bias
    steps, x_tiles = n_tokens // ATOM, width // columns
    counts = np.arange(min(g.shape[1] // size, len(pool) // lines) + 1)
    tiles = -(-counts * size // (multipliers * ATOM)) * (x_tiles + bias)
    plan = best_splits(tiles, multipliers * ATOM, columns, steps, programs)

    def multiply(g: Ref, x: Ref, ones: Ref, ids: Ref, table: Ref, layers: Ref, _: Ref, *rest: Any) -> None:
        pool, scratch, ring = rest
        strips = _Strips(ActiveChunks(ids, table, layers), size)
        splits = _look_up(plan, strips.chunks)
        groups = lax.div(strips.count + (multipliers - 1), jnp.int32(multipliers))
        n_tiles = groups * (x_tiles + bias)

        def describe(job: Array) -> Job:
            split, tile = lax.div(job, n_tiles), lax.div(lax.rem(job, n_tiles), groups)
            first_strip = lax.rem(job, groups) * multipliers
            # A warpgroup past the last strip repeats it and stores nothing, which keeps the loop free of branches.
            sources = [strips.rows(jnp.minimum(first_strip + i, strips.count - 1)) for i in range(multipliers)]

            def copy_right(step: Array, *to: Ref) -> None:
                pl.when(tile < x_tiles)(lambda: plgpu.copy_gmem_to_smem(x.at[blocks(step), blocks(tile, columns)], *to))
                if bias:
                    pl.when(tile >= x_tiles)(lambda: plgpu.copy_gmem_to_smem(ones, *to))

            def finish(total: Array) -> None:
                strip = first_strip + warpgroup()
                line, lanes, real = strips.slot(strip) * lines, strips.lanes(strip), strip < strips.count

                def store(target: Ref, line: Array, add: bool) -> None:
                    @pl.when(tile < x_tiles)
                    def _weights() -> None:
                        for at in range(0, columns, ATOM):
                            piece = target.at[pl.ds(line + tile * columns + at, ATOM), lanes]
                            store_transposed(piece, total[:, at : at + ATOM], add=add)

                    if bias:

                        @pl.when(tile >= x_tiles)
                        def _biases() -> None:
                            db, place = total[:, :_ONES].sum(axis=1) * (1 / _ONES), target.at[line + width, lanes]
                            place[...] = db + load(place, _ONE_A_ROW) if add else db

                pl.when(real & (splits == 1))(lambda: store(pool, strips.start + line, True))
                pl.when(real & (splits > 1))(lambda: store(scratch, split * strips.chunks * lines + line, False))

            first, last = lax.div(split * steps, splits), lax.div((split + 1) * steps, splits)
            return Job(first, last, lambda step, i: g.at[blocks(step), sources[i]], copy_right, finish)

        run_jobs(ring, describe, n_tiles * splits, programs, transpose_left=True)

    # Not all ones: XLA would fill such a constant anew, with one more launch, at every call.
    ones = np.tile(np.arange(columns) < _ONES, (ATOM, 1)).astype(x.dtype)
    most_chunks = (counts * plan)[plan > 1].max(initial=1)
    pool, scratch = launch(
        multiply,
        [g, x, jnp.asarray(ones), *chunks, pool],
        [pool, jax.ShapeDtypeStruct((most_chunks * lines, size), pool.dtype)],
        programs=programs,
        warpgroups=multipliers + 1,
        shared=[ring_memory(multipliers, columns, stages, x.dtype)],
        in_place={6: 0},
        name="mosaic_dw",
    )
    return pool if plan.max() == 1 else _add_shares(pool, scratch, chunks, plan, width, bias, _SUM_WAVES * programs)


def _look_up(plan: np.ndarray, count: Array) -> Array:
    """Return `plan[count]`. It changes in few places, and comparing with those is quicker than a trip to memory."""
    value = jnp.int32(plan[0])
    for place in np.flatnonzero(np.diff(plan)) + 1:
        value = lax.select(count >= int(place), jnp.int32(plan[place]), value)
    return value


def _add_shares(
    pool: Array, scratch: Array, chunks: ActiveChunks, plan: np.ndarray, width: int, bias: bool, programs: int
) -> Array:
    """Add the shares in `scratch` to the pool. A job is a contiguous run of one chunk's lines, or its line of db."""
    size, lines = pool.shape[1], width + bias
    height = np.gcd(ATOM, pl.next_power_of_2(max(2, _SUM_NUMBERS // size))).item()

    def kernel(scratch: Ref, ids: Ref, table: Ref, layers: Ref, _: Ref, pool: Ref) -> None:
        strips = _Strips(ActiveChunks(ids, table, layers), size)
        splits, runs = _look_up(plan, strips.chunks), jnp.int32(width // height + bias)

        def add(line: Array, is_bias: bool) -> None:
            def at(line: Array) -> Any:
                return line if is_bias else pl.ds(line, height)

            def read(ref: Ref, line: Array) -> Array:
                return load(ref.at[at(line)], _ONE_A_ROW) if is_bias else ref[at(line)]

            def add_some(turn: Array, total: Array) -> Array:
                for i in range(SUM_LOADS):
                    split = turn * SUM_LOADS + i
                    share = read(scratch, jnp.minimum(split, splits - 1) * strips.chunks * lines + line)
                    total += jnp.where(split < splits, share, 0)
                return total

            turns = lax.div(splits + (SUM_LOADS - 1), jnp.int32(SUM_LOADS))
            pool[at(strips.start + line)] = lax.fori_loop(
                jnp.int32(0), turns, add_some, read(pool, strips.start + line)
            )

        @pl.loop(program(), jnp.where(splits > 1, strips.chunks * runs, 0), step=programs)
        def _job(job: Array) -> None:
            column = lax.rem(job, runs) * height
            line = lax.div(job, runs) * lines + column
            pl.when(column < width)(lambda: add(line, False))
            if bias:
                pl.when(column >= width)(lambda: add(line, True))

    return launch(kernel, [scratch, *chunks, pool], [pool], programs=programs, in_place={4: 0}, name="mosaic_dw_sum")[0]


@functools.partial(jax.jit, static_argnames=["chunk_size", "tokens", "columns", "programs", "stages", "dtype"])
def dx_with_tiles(
    g: Array,
    weight: Array,
    chunks: ActiveChunks,
    *,
    chunk_size: int,
    tokens: int,
    columns: int,
    programs: int,
    stages: int,
    dtype: DTypeLike | None = None,
) -> Array:
    """Compute dX from the active chunks only.

    A job is one tile of dX, with a block of tokens in each warpgroup, and sums over the active strips, reading no
    others. Its result leaves through shared memory by TMA, while the next job runs.

    `g` and `weight` hold 16-bit numbers. Their sizes, and the chunk size, are multiples of `ATOM`.
    """
    dx = jax.ShapeDtypeStruct((len(g), weight.shape[1]), dtype or g.dtype)
    multipliers, columns = min(tokens, len(g)) // ATOM, fit_columns(columns, dx.shape[1])
    token_blocks, column_tiles = len(g) // ATOM, dx.shape[1] // columns
    n_jobs = pl.cdiv(token_blocks, multipliers) * column_tiles
    programs = min(programs, n_jobs)

    def kernel(g: Ref, weight: Ref, ids: Ref, table: Ref, layers: Ref, dx: Ref, ring: Ring, results: Ref) -> None:
        strips = _Strips(ActiveChunks(ids, table, layers), chunk_size)

        def describe(job: Array) -> Job:
            first_block = lax.div(job, jnp.int32(column_tiles)) * multipliers
            tile = blocks(lax.rem(job, jnp.int32(column_tiles)), columns)

            def left(strip: Array, i: int) -> Ref:
                return g.at[blocks(jnp.minimum(first_block + i, token_blocks - 1)), strips.rows(strip)]

            def copy_right(strip: Array, *to: Ref) -> None:
                plgpu.copy_gmem_to_smem(weight.at[strips.rows(strip), tile], *to)

            def finish(total: Array) -> None:
                block, result = first_block + warpgroup(), results.at[warpgroup()]

                @pl.when(block < token_blocks)
                def _store() -> None:
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    result[...] = total.astype(dx.dtype)
                    plgpu.commit_smem()
                    plgpu.copy_smem_to_gmem(result, dx.at[blocks(block), tile])

            return Job(jnp.int32(0), strips.count, left, copy_right, finish)

        run_jobs(ring, describe, n_jobs, programs)
        plgpu.wait_smem_to_gmem(0)

    shared = [ring_memory(multipliers, columns, stages, g.dtype), swizzled((multipliers, ATOM, columns), dx.dtype)]
    inputs = [g, weight, *chunks]
    (y,) = launch(kernel, inputs, [dx], programs=programs, warpgroups=multipliers + 1, shared=shared, name="mosaic_dx")
    return y
