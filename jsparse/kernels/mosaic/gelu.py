"""The MLP's two matmuls that have a GELU behind them, with the GELU applied while the sums are in registers.

A job is one tile of the result, with a block of tokens in each warpgroup. What its end needs, the bias or the GELU's
inputs, arrives by TMA during its first steps. Results leave through shared memory, one block at a time.
The matmuls are a little slower than cuBLAS's, but a pass over the model's largest activations is saved.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jsparse.kernels.choice import ATOM
from jsparse.kernels.gelu_fit import FIT, inverse_tanh_of_erf
from jsparse.kernels.mosaic.launch import Ref, launch, load, one_by_one, plain_refs_only, warpgroup
from jsparse.kernels.mosaic.pipeline import Job, blocks, fit_columns, ring_memory, run_jobs, swizzled

_MULTIPLIERS = 2
_BAND = 8  # Tiles of columns that the programs work on at one time, so that they share their operands in L2.
_FETCH_STEP = 4  # By then the last job's results have left shared memory.
_SLOTS = 2
_ONE_A_COLUMN = plgpu.Layout.WGMMA.reduce(0)


class _Tile(NamedTuple):
    """One warpgroup's part of a job."""

    rows: Any
    first_column: Array

    def block(self, ref: Ref, i: int) -> Ref:
        return ref.at[self.rows, pl.ds(self.first_column + i * ATOM, ATOM)]


@functools.partial(jax.jit, static_argnames=["columns", "programs", "stages"])
def forward(x: Array, weight: Array, bias: Array, *, columns: int, programs: int, stages: int) -> list[Array]:
    """Compute `h = x @ weight.T + bias` and `gelu(h)`.

    The sizes are multiples of `ATOM`, and the tokens of twice that.
    """
    columns, hidden = fit_columns(columns, len(weight)), jax.ShapeDtypeStruct((len(x), len(weight)), x.dtype)

    def fetch(tile: _Tile, landed: Ref, bias: Ref, *refs: Ref) -> None:
        plgpu.copy_gmem_to_smem(bias.at[pl.ds(tile.first_column, columns)], refs[-1].at[warpgroup()], landed)

    def finish(tile: _Tile, i: int, sums: Array, _: Ref, hidden: Ref, activated: Ref, slots: Ref, bias: Ref) -> None:
        h = sums + lax.broadcast_in_dim(load(bias.at[warpgroup(), blocks(i)], _ONE_A_COLUMN), sums.shape, (1,))
        for slot, (target, values) in enumerate([(hidden, h), (activated, _gelu(h))]):
            plgpu.wait_smem_to_gmem(_SLOTS - 1, wait_read_only=True)
            _send(values, slots.at[warpgroup(), slot], tile.block(target, i))

    shared = [swizzled((_MULTIPLIERS, _SLOTS, ATOM, ATOM), x.dtype), plgpu.SMEM((_MULTIPLIERS, columns), jnp.float32)]
    settings = _Settings("mosaic_gelu", columns, programs, stages, fetches=1, transposed=not plain_refs_only())
    matmul = one_by_one(functools.partial(_matmul, settings, fetch, finish, [hidden] * 2, shared))
    return matmul(x, weight if settings.transposed else weight.T, bias.astype(jnp.float32))


@functools.partial(jax.jit, static_argnames=["columns", "programs", "stages"])
def backward(g: Array, weight: Array, hidden: Array, *, columns: int, programs: int, stages: int) -> Array:
    """Compute `(g @ weight) * gelu'(hidden)`."""
    columns = fit_columns(columns, weight.shape[1])

    def fetch(tile: _Tile, landed: Ref, hidden: Ref, _: Ref, slots: Ref) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for i in range(columns // ATOM):
            plgpu.copy_gmem_to_smem(tile.block(hidden, i), slots.at[warpgroup(), i], landed)

    def finish(tile: _Tile, i: int, sums: Array, _: Ref, result: Ref, slots: Ref) -> None:
        slot = slots.at[warpgroup(), i]
        _send(sums * _slope(slot[...].astype(jnp.float32)), slot, tile.block(result, i))

    shared = [swizzled((_MULTIPLIERS, columns // ATOM, ATOM, ATOM), g.dtype)]
    settings = _Settings("mosaic_gelu_backward", columns, programs, stages, fetches=columns // ATOM, transposed=False)
    result = jax.ShapeDtypeStruct(hidden.shape, hidden.dtype)
    return one_by_one(functools.partial(_matmul, settings, fetch, finish, [result], shared))(g, weight, hidden)[0]


class _Settings(NamedTuple):
    name: str
    columns: int
    programs: int
    stages: int
    fetches: int
    """The copies that `fetch` starts."""
    transposed: bool
    """Whether the right operand is `[columns, sum]`."""


def _matmul(
    settings: _Settings,
    fetch: Callable[..., None],
    finish: Callable[..., None],
    outputs: Sequence[jax.ShapeDtypeStruct],
    shared: Sequence[Any],
    *inputs: Array,
) -> list[Array]:
    """Multiply the first two `inputs`. `fetch` and `finish` get the refs of the third, of `outputs` and of `shared`."""
    columns, (tokens, depth) = settings.columns, inputs[0].shape
    row_tiles, column_tiles = tokens // (_MULTIPLIERS * ATOM), outputs[0].shape[1] // columns
    band = fit_columns(_BAND * ATOM, column_tiles * ATOM) // ATOM
    steps, programs = depth // ATOM, min(settings.programs, row_tiles * column_tiles)

    def kernel(left: Ref, right: Ref, *refs: Ref) -> None:
        *own, ring, landed = refs

        def describe(job: Array) -> Job:
            row_of_bands, place = lax.div(job, jnp.int32(band)), lax.rem(job, jnp.int32(band))
            first_block = lax.rem(row_of_bands, jnp.int32(row_tiles)) * _MULTIPLIERS
            column = lax.div(row_of_bands, jnp.int32(row_tiles)) * band + place
            tile = _Tile(blocks(first_block + warpgroup()), column * columns)

            def copy_right(step: Array, *to: Ref) -> None:
                at = blocks(step), blocks(column, columns)
                plgpu.copy_gmem_to_smem(right.at[at[::-1] if settings.transposed else at], *to)

            def meanwhile(step: Array) -> None:
                pl.when(step == min(_FETCH_STEP, steps - 1))(lambda: fetch(tile, landed.at[warpgroup()], *own))

            def finish_all(total: Array) -> None:
                plgpu.barrier_wait(landed.at[warpgroup()])
                for i in range(columns // ATOM):
                    finish(tile, i, total[:, i * ATOM : (i + 1) * ATOM], *own)

            def left_block(step: Array, i: int) -> Ref:
                return left.at[blocks(first_block + i), blocks(step)]

            return Job(jnp.int32(0), jnp.int32(steps), left_block, copy_right, finish_all, meanwhile)

        run_jobs(ring, describe, row_tiles * column_tiles, programs, transpose_right=settings.transposed)
        plgpu.wait_smem_to_gmem(0)

    ring = ring_memory(_MULTIPLIERS, columns, settings.stages, inputs[0].dtype, transpose_right=settings.transposed)
    landed = plgpu.Barrier(num_arrivals=settings.fetches, num_barriers=_MULTIPLIERS)
    options: dict[str, Any] = {"programs": programs, "warpgroups": _MULTIPLIERS + 1, "approximate": True}
    return launch(kernel, inputs, outputs, shared=[*shared, ring, landed], name=settings.name, **options)


def _send(values: Array, slot: Ref, target: Ref) -> None:
    slot[...] = values.astype(slot.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(slot, target)


def _erf(x: Array) -> tuple[Array, Array]:
    """Compute `erf(x / sqrt 2)` by the card's one-instruction tanh, and the square that the polynomial took."""
    inner, square = inverse_tanh_of_erf(x)
    return jnp.tanh(inner), square


def _gelu(x: Array) -> Array:
    half = 0.5 * x
    return half + half * _erf(x)[0]


def _slope(x: Array) -> Array:
    erf, square = _erf(x)
    inner = 0.5 * FIT[0] + square * (1.5 * FIT[1] + square * (2.5 * FIT[2]))
    return 0.5 + 0.5 * erf + x * inner * (1 - erf * erf)
