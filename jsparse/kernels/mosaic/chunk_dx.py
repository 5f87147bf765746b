"""dX from the active chunks only.

A job is one tile of dX, with a block of tokens in each warpgroup, and sums over the active strips, reading no others.
Its result leaves through shared memory by TMA, while the next job runs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jsparse.kernels.choice import ATOM
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.kernels.mosaic.launch import Ref, launch, warpgroup
from jsparse.kernels.mosaic.pipeline import Job, Ring, Strips, blocks, fit_columns, ring_memory, run_jobs, swizzled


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
    """`g` and `weight` hold 16-bit numbers. Their sizes, and the chunk size, are multiples of `ATOM`."""
    dx = jax.ShapeDtypeStruct((len(g), weight.shape[1]), dtype or g.dtype)
    multipliers, columns = min(tokens, len(g)) // ATOM, fit_columns(columns, dx.shape[1])
    token_blocks, column_tiles = len(g) // ATOM, dx.shape[1] // columns
    n_jobs = pl.cdiv(token_blocks, multipliers) * column_tiles
    programs = min(programs, n_jobs)

    def kernel(g: Ref, weight: Ref, ids: Ref, table: Ref, layers: Ref, dx: Ref, ring: Ring, results: Ref) -> None:
        strips = Strips(ActiveChunks(ids, table, layers), chunk_size)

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
    return launch(kernel, inputs, [dx], programs=programs, warpgroups=multipliers + 1, shared=shared, name="mosaic_dx")[
        0
    ]
