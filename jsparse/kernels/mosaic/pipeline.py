"""The warp-specialised product loop of all the kernels.

A program has one warpgroup that loads and several that multiply. In each step the loader fills one stage of a ring in
shared memory by TMA: a left block for each multiplier, and a right block that they share. The ring runs on from job to
job, so the next job's first loads overlap this job's stores.

Each stage has two barriers. `full` completes when all its copies have landed, and `empty` when all multipliers have
released it. Both sides get their steps from the same `Job`, and every step has the same copies and releases, so each
wait has its arrivals. No program waits for another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jsparse.kernels.choice import ATOM
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.kernels.mosaic.launch import Ref, plain_refs_only, program, warpgroup


class Job(NamedTuple):
    """Multiplier `i` sums `left_i @ right` over the steps from `first` up to `last`."""

    first: Array
    last: Array
    left: Callable[[Array, int], Ref]
    """The block `[ATOM, ATOM]` in global memory, for a step and a multiplier."""
    copy_right: Callable[[Array, Ref, Ref], None]
    """For a step, start exactly one copy to the given block `[ATOM, columns]`, with the given barrier."""
    finish: Callable[[Array], None]
    """Runs in each multiplier, on its sum `[ATOM, columns]`."""
    meanwhile: Callable[[Array], None] = lambda step: None
    """Runs in each multiplier while a step's product is under way."""


class Ring(NamedTuple):
    left: Ref
    right: Ref
    full: Ref
    empty: Ref


class Strips:
    """A layer's active rows, cut into strips of `ATOM`, as a kernel reads them from the selection."""

    def __init__(self, chunks: ActiveChunks, chunk_size: int) -> None:
        layer = chunks.layers[0]
        self.first, self.chunks, self.start, self.offset = (chunks.table[layer, field] for field in range(4))
        self.ids, self.per_chunk = chunks.ids, jnp.int32(chunk_size // ATOM)
        self.count = self.chunks * self.per_chunk

    def slot(self, strip: Array) -> Array:
        """The place of a strip's chunk among the layer's active ones."""
        return lax.div(strip, self.per_chunk)

    def lanes(self, strip: Array) -> Any:
        return blocks(lax.rem(strip, self.per_chunk))

    def rows(self, strip: Array) -> Any:
        chunk = self.ids[self.first + self.slot(strip)] - self.offset
        return blocks(chunk * self.per_chunk + lax.rem(strip, self.per_chunk))


def blocks(index: Array | int, length: int = ATOM) -> Any:
    return pl.ds(index * length, length)


def fit_columns(columns: int, width: int) -> int:
    """The widest tile, up to `columns`, that divides `width`."""
    return max(n for n in range(ATOM, columns + 1, ATOM) if width % n == 0)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """Shared memory in the order that TMA writes and wgmma reads."""
    tile = plgpu.TilingTransform((8, 128 // jnp.dtype(dtype).itemsize))  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tile, plgpu.SwizzleTransform(128)))  # type: ignore[abstract]


def ring_memory(
    multipliers: int, columns: int, stages: int, dtype: DTypeLike, *, transpose_right: bool = False
) -> Ring:
    if stages < 2:
        raise ValueError(f"stages must be at least 2, not {stages}: a stage is released only once the next is in use")
    return Ring(
        swizzled((stages + plain_refs_only(), multipliers, ATOM, ATOM), dtype),
        swizzled((stages, columns, ATOM) if transpose_right else (stages, ATOM, columns), dtype),
        plgpu.Barrier(num_arrivals=multipliers + 1, num_barriers=stages),
        plgpu.Barrier(num_arrivals=multipliers, num_barriers=stages),
    )


def run_jobs(
    ring: Ring,
    describe: Callable[[Array], Job],
    n_jobs: Array | int,
    programs: int,
    *,
    transpose_left: bool = False,
    transpose_right: bool = False,
) -> None:
    """Program `p` does the jobs `p`, `p + programs`, and so on. Its last warpgroup is the loader."""
    multipliers, stages, columns = (
        ring.left.shape[1],
        ring.right.shape[0],
        ring.right.shape[1 if transpose_right else 2],
    )
    me, zero = warpgroup(), jnp.int32(0)

    def stage_of(turn: Array) -> Array:
        return lax.rem(turn, jnp.int32(stages))

    def for_each_job(work: Callable[[Job, Array], None]) -> Array:
        """A turn counts the program's steps over all its jobs. `work` gets what turns a step into a turn."""

        def do(index: Array, turns: Array) -> Array:
            job = describe(program() + index * programs)
            work(job, turns - job.first)
            return turns + job.last - job.first

        return lax.fori_loop(zero, lax.div(n_jobs + (programs - 1) - program(), jnp.int32(programs)), do, zero)

    def load(job: Job, shift: Array) -> None:
        @pl.loop(job.first, job.last)
        def _step(step: Array) -> None:
            stage, sources = stage_of(step + shift), [job.left(step, i) for i in range(multipliers)]
            pl.when(step + shift >= stages)(lambda: plgpu.barrier_wait(ring.empty.at[stage]))
            job.copy_right(step, ring.right.at[stage], ring.full.at[stage])
            for i, source in enumerate(sources):
                plgpu.copy_gmem_to_smem(source, ring.left.at[stage, i], ring.full.at[stage])

    def left_operand(stage: Array) -> Ref:
        if not transpose_left:
            return ring.left.at[stage, me]
        if not plain_refs_only():
            return ring.left.at[stage, me].transpose((1, 0))
        ring.left[stages, me] = ring.left[stage, me].T
        return ring.left.at[stages, me]

    def multiply(job: Job, shift: Array) -> None:
        def release_before(step: Array) -> None:
            pl.when(step > job.first)(lambda: plgpu.barrier_arrive(ring.empty.at[stage_of(step + shift - 1)]))

        def sum_products(total: Ref) -> Array:
            @pl.loop(job.first, job.last)
            def _step(step: Array) -> None:
                stage = stage_of(step + shift)
                plgpu.barrier_wait(ring.full.at[stage])
                right = ring.right.at[stage]
                plgpu.wgmma(total, left_operand(stage), right.transpose((1, 0)) if transpose_right else right)
                plgpu.wgmma_wait(1)  # This step's product stays in flight, so the tensor cores never wait.
                release_before(step)
                job.meanwhile(step)

            return total[...]

        total = pl.run_scoped(sum_products, plgpu.ACC((ATOM, columns), jnp.float32))
        release_before(job.last)
        job.finish(total)

    @pl.when(me == multipliers)
    def _loader() -> None:
        turns = for_each_job(load)
        # The interpreter insists that whoever waits on a barrier sees all its completions.
        pl.loop(jnp.maximum(turns - stages, 0), turns)(lambda turn: plgpu.barrier_wait(ring.empty.at[stage_of(turn)]))

    @pl.when(me < multipliers)
    def _multiplier() -> None:
        for_each_job(multiply)
