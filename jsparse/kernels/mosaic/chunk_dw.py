"""dW and db of the active chunks, added to the pool.

A job multiplies a few strips of `g`, one in each warpgroup, by one tile of `x`, over a share of the tokens. After the
last tile of `x` comes a tile of ones, which gives db. Neighbouring jobs read the same tokens, from L2.

Few active chunks give few tiles, so the tokens are split until every program has a job. Each share then leaves a copy
of the layer's part of the pool in scratch memory, and a second kernel adds them in a fixed order.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jsparse.kernels.choice import ATOM
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.kernels.mosaic.launch import Ref, launch, load, program, store_transposed, warpgroup
from jsparse.kernels.mosaic.pipeline import Job, Strips, blocks, fit_columns, ring_memory, run_jobs

_MAX_SPLITS = 16
_SUM_NUMBERS, _SUM_LOADS, _SUM_WAVES = 2048, 4, 4  # A job of the second kernel, its loads in flight, programs a core.
_ONES = 8  # The narrowest slice of an accumulator. Its columns are all db.
_ONE_A_ROW = plgpu.Layout.WGMMA.reduce(1)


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
    """`g` and `x` hold 16-bit numbers. Their sizes, and the chunk size, are multiples of `ATOM`."""
    (n_tokens, width), size = x.shape, pool.shape[1]
    multipliers, columns, lines = min(rows, g.shape[1]) // ATOM, fit_columns(columns, width), width + bias
    steps, x_tiles = n_tokens // ATOM, width // columns
    counts = np.arange(min(g.shape[1] // size, len(pool) // lines) + 1)
    tiles = -(-counts * size // (multipliers * ATOM)) * (x_tiles + bias)
    plan = best_splits(tiles, multipliers * ATOM, columns, steps, programs)

    def multiply(g: Ref, x: Ref, ones: Ref, ids: Ref, table: Ref, layers: Ref, _: Ref, *rest: Any) -> None:
        pool, scratch, ring = rest
        strips = Strips(ActiveChunks(ids, table, layers), size)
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


def best_splits(tiles: np.ndarray, rows: int, columns: int, steps: int, programs: int) -> np.ndarray:
    """For each number of tiles, into how many shares to cut the tokens so that the sum is ready soonest.

    Times are estimates in an H100's cycles: a core does 2048 multiply-adds or loads 64 bytes in one, and the card moves
    about 3000 bytes through L2. A job takes 4000 more to start and store, and each round of the second kernel 1500.
    """
    splits, tiles = np.arange(1, min(_MAX_SPLITS, steps) + 1), tiles[:, None]
    step = ATOM * max(rows * columns / 2048, (rows + columns) * 2 / 64)
    products = np.ceil(tiles * splits / programs) * (np.ceil(steps / splits) * step + 4000)
    sums = 2 * splits * tiles * rows * columns * 4 / 3000 + 1500 * (1 + np.ceil(splits / _SUM_LOADS))
    return splits[np.argmin(products + (splits > 1) * sums, axis=1)]


def _look_up(plan: np.ndarray, count: Array) -> Array:
    """`plan[count]`. It changes in few places, and comparing with those is quicker than one more trip to memory."""
    value = jnp.int32(plan[0])
    for place in np.flatnonzero(np.diff(plan)) + 1:
        value = lax.select(count >= int(place), jnp.int32(plan[place]), value)
    return value


def _add_shares(
    pool: Array, scratch: Array, chunks: ActiveChunks, plan: np.ndarray, width: int, bias: bool, programs: int
) -> Array:
    """A job is a run of one chunk's lines, which is contiguous in the pool and in each share, or its line of db."""
    size, lines = pool.shape[1], width + bias
    height = np.gcd(ATOM, pl.next_power_of_2(max(2, _SUM_NUMBERS // size))).item()

    def kernel(scratch: Ref, ids: Ref, table: Ref, layers: Ref, _: Ref, pool: Ref) -> None:
        strips = Strips(ActiveChunks(ids, table, layers), size)
        splits, runs = _look_up(plan, strips.chunks), jnp.int32(width // height + bias)

        def add(line: Array, is_bias: bool) -> None:
            def at(line: Array) -> Any:
                return line if is_bias else pl.ds(line, height)

            def read(ref: Ref, line: Array) -> Array:
                return load(ref.at[at(line)], _ONE_A_ROW) if is_bias else ref[at(line)]

            def add_some(turn: Array, total: Array) -> Array:
                for i in range(_SUM_LOADS):
                    split = turn * _SUM_LOADS + i
                    share = read(scratch, jnp.minimum(split, splits - 1) * strips.chunks * lines + line)
                    total += jnp.where(split < splits, share, 0)
                return total

            turns = lax.div(splits + (_SUM_LOADS - 1), jnp.int32(_SUM_LOADS))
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
