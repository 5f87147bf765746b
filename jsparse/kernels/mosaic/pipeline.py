"""The warp-specialised matmul loop that the kernels share, and its operands.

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
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jsparse.kernels.choice import ATOM
from jsparse.kernels.mosaic.launch import Ref, laid_out, load, load_transposed, plain_refs_only, program, warpgroup

# A float32 number is the sum of three bfloat16 terms. Six of the nine products of two such sums matter.
LEFT_TERMS, RIGHT_TERMS = (2, 1, 0, 1, 0, 0), (0, 1, 2, 0, 1, 0)
_MAX_SPLITS = 16
# Five warpgroups start with 96 registers a thread, which is too few to widen an operand.
_LOADER_REGISTERS, _MULTIPLIER_REGISTERS = 32, 112
SUM_LOADS = 4
"""The loads that are in flight while the shares of a split sum are added."""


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
    """Runs in each multiplier while a step's matmul is under way."""


class Ring(NamedTuple):
    left: Ref
    right: Ref
    full: Ref
    empty: Ref
    widened: Ref = None
    """A block for each multiplier, for the interpreters, whose wgmma takes no operand from registers."""


def blocks(index: Array | int, length: int = ATOM) -> Any:
    return pl.ds(index * length, length)


def divide(number: Array, by: int) -> tuple[Array, Array]:
    return lax.div(number, jnp.int32(by)), lax.rem(number, jnp.int32(by))


def fit_columns(columns: int, width: int) -> int:
    """Return the widest tile, up to `columns`, that divides `width`."""
    return max(n for n in range(ATOM, columns + 1, ATOM) if width % n == 0)


def swizzled(shape: tuple[int, ...], dtype: DTypeLike, width: int = 128) -> Any:
    """Declare shared memory in the order that TMA writes and wgmma reads, swizzled over at most `width` numbers."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = min(width * itemsize, 128)
    transforms = plgpu.TilingTransform((8, swizzle // itemsize)), plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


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
    multipliers, stages = ring.left.shape[1], ring.right.shape[0]
    columns = ring.right.shape[1 if transpose_right else 2]
    me, zero, widens = warpgroup(), jnp.int32(0), ring.left.dtype != ring.right.dtype
    crowded = widens and multipliers == 4

    def stage_of(turn: Array) -> Array:
        return lax.rem(turn, jnp.int32(stages))

    def for_each_job(work: Callable[[Job, Array], None]) -> Array:
        """A turn counts the program's steps over all its jobs. `work` gets what turns a step into a turn."""

        def do(index: Array, turns: Array) -> Array:
            job = describe(program() + index * programs)
            work(job, turns - job.first)
            return turns + job.last - job.first

        return lax.fori_loop(zero, lax.div(n_jobs + (programs - 1) - program(), jnp.int32(programs)), do, zero)

    def fill(job: Job, shift: Array) -> None:
        @pl.loop(job.first, job.last)
        def _step(step: Array) -> None:
            stage, sources = stage_of(step + shift), [job.left(step, i) for i in range(multipliers)]
            pl.when(step + shift >= stages)(lambda: plgpu.barrier_wait(ring.empty.at[stage]))
            job.copy_right(step, ring.right.at[stage], ring.full.at[stage])
            for i, source in enumerate(sources):
                plgpu.copy_gmem_to_smem(source, ring.left.at[stage, i], ring.full.at[stage])

    def left_operand(stage: Array) -> Ref:
        if widens:
            return _widened(ring, stage, transpose_left)
        if not transpose_left:
            return ring.left.at[stage, me]
        if not plain_refs_only():
            return ring.left.at[stage, me].transpose((1, 0))
        ring.left[stages, me] = ring.left[stage, me].T
        return ring.left.at[stages, me]

    def multiply(job: Job, shift: Array) -> None:
        def release_before(step: Array) -> None:
            pl.when(step > job.first)(lambda: plgpu.barrier_arrive(ring.empty.at[stage_of(step + shift - 1)]))

        def sum_steps(total: Ref) -> Array:
            @pl.loop(job.first, job.last)
            def _step(step: Array) -> None:
                stage = stage_of(step + shift)
                plgpu.barrier_wait(ring.full.at[stage])
                right = ring.right.at[stage]
                plgpu.wgmma(total, left_operand(stage), right.transpose((1, 0)) if transpose_right else right)
                if widens:  # The next step overwrites this one's operand.
                    plgpu.wgmma_wait(0)
                    plgpu.barrier_arrive(ring.empty.at[stage])
                else:  # This step's matmul stays in flight, so the tensor cores never wait.
                    plgpu.wgmma_wait(1)
                    release_before(step)
                job.meanwhile(step)

            return total[...]

        total = pl.run_scoped(sum_steps, plgpu.ACC((ATOM, columns), jnp.float32))
        if not widens:
            release_before(job.last)
        job.finish(total)

    @pl.when(me == multipliers)
    def _loader() -> None:
        if crowded:
            plgpu.set_max_registers(_LOADER_REGISTERS, action="decrease")
        turns = for_each_job(fill)
        # The interpreter insists that whoever waits on a barrier sees all its completions.
        pl.loop(jnp.maximum(turns - stages, 0), turns)(lambda turn: plgpu.barrier_wait(ring.empty.at[stage_of(turn)]))

    @pl.when(me < multipliers)
    def _multiplier() -> None:
        if crowded:
            plgpu.set_max_registers(_MULTIPLIER_REGISTERS, action="increase")
        for_each_job(multiply)


def _widened(ring: Ring, stage: Array, transpose: bool) -> Any:
    """Return a multiplier's left block of 8-bit numbers in registers, in the type of the right one."""
    block, layout = ring.left.at[stage, warpgroup()], plgpu.Layout.WGMMA
    values = load_transposed(block) if transpose else load(block, layout)
    exact = values if values.dtype == jnp.int8 else values.astype(jnp.float32)  # Hopper casts no fp8 to bfloat16.
    values = laid_out(exact.astype(ring.right.dtype), layout)
    if ring.widened is None:
        return values
    ring.widened[warpgroup()] = values
    plgpu.commit_smem()
    return ring.widened.at[warpgroup()]


def best_splits(tiles: np.ndarray, rows: int, columns: int, steps: int, programs: int) -> np.ndarray:
    """Choose, for each number of tiles, into how many shares to cut the tokens so that the sum is ready soonest.

    Times are estimates in an H100's cycles: a core does 2048 multiply-adds or loads 64 bytes in one, and the card moves
    about 3000 bytes through L2. A job takes 4000 more to start and store, and each round of the second kernel 1500.
    """
    splits, tiles = np.arange(1, min(_MAX_SPLITS, steps) + 1), tiles[:, None]
    step = ATOM * max(rows * columns / 2048, (rows + columns) * 2 / 64)
    matmuls = np.ceil(tiles * splits / programs) * (np.ceil(steps / splits) * step + 4000)
    sums = 2 * splits * tiles * rows * columns * 4 / 3000 + 1500 * (1 + np.ceil(splits / SUM_LOADS))
    return splits[np.argmin(matmuls + (splits > 1) * sums, axis=1)]


def bfloat16_terms(array: Array, order: tuple[int, ...], axis: int) -> Array:
    """Split a float32 array into bfloat16 terms, side by side along the summed `axis`.

    A 16-bit array stays as it is.
    """
    if array.dtype.itemsize == 2:
        return array
    terms = []
    for _ in range(3):
        terms.append(lax.reduce_precision(array, exponent_bits=8, mantissa_bits=7))
        array -= terms[-1]
    return jnp.concatenate([terms[i] for i in order], axis).astype(jnp.bfloat16)


def pad_to_blocks(array: Array, *axes: int) -> Array:
    return jnp.pad(array, [(0, -size % ATOM if axis in axes else 0) for axis, size in enumerate(array.shape)])
