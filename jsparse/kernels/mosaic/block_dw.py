"""dW of a block-sparse matrix.

A job is one block, with `ATOM` of its rows in each warpgroup, and sums over the tokens. Jobs are equally long whatever
the pattern, and those that run together read the same tokens, from L2. The blocks that are left for the last round may
be too few for the programs, so their tokens are split, and XLA adds the shares in a fixed order.

A wgmma has no fewer than `ATOM` rows. A smaller block is computed with its neighbours above and below, and cut out.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jsparse.kernels.block_operands import Blocks
from jsparse.kernels.choice import ATOM
from jsparse.kernels.mosaic.block_matmul import narrow_ring
from jsparse.kernels.mosaic.chunk_dw import best_splits
from jsparse.kernels.mosaic.launch import Ref, launch, warpgroup
from jsparse.kernels.mosaic.pipeline import Job, blocks, ring_memory, run_jobs


@functools.partial(jax.jit, static_argnames=["programs", "stages"])
def sampled_with_tiles(pattern: Blocks, dy: Array, x: Array, *, programs: int, stages: int) -> Array:
    """`dy` and `x` hold 16-bit numbers. The tokens and the width of `dy` are multiples of `ATOM`."""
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
        shared=[narrow_ring(ring, ring.left.shape, ring.right.shape)],
        name="mosaic_block_dw",
    )
    if n_split:
        dw = lax.dynamic_update_slice_in_dim(dw, shares[0].reshape(splits, -1, size).sum(0), n_whole * height, 0)
    dw = dw.reshape(count, height // size, size, size)
    return dw[:, 0] if height == size else dw[np.arange(count), pattern.rows % (height // size)]
