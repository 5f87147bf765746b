"""A norm with one kernel for each pass. A program takes whole rows, so their statistics stay in registers."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.triton.primitives import Ref, launch, span
from jsparse.kernels.xla import norm as plain

_MAX_WIDTH = 8192
_WARPS_IN_ALL = 2112  # 16 on each of an H100's cores.


class _Tiles(NamedTuple):
    """An array `[n_rows, width]`, in tiles of whole rows."""

    n_rows: int
    width: int
    rows: int
    columns: int

    @classmethod
    def of(cls, x: Array, elements: int) -> "_Tiles":
        columns = pl.next_power_of_2(x.shape[-1])
        return cls(x.size // x.shape[-1], x.shape[-1], max(1, elements // columns), columns)

    @property
    def number(self) -> int:
        return pl.cdiv(self.n_rows, self.rows)

    def locate(self, index: Any) -> tuple[tuple[Array, Array], Array]:
        """Return a tile's indices and mask."""
        row, column = span(index, self.rows)[:, None], span(0, self.columns)[None, :]
        return (row, column), (row < self.n_rows) & (column < self.width)

    def load(self, ref: Ref, index: Any) -> Array:
        at, mask = self.locate(index)
        return plt.load(ref.at[at], mask=mask, other=0)

    def store(self, ref: Ref, index: Any, values: Array) -> None:
        at, mask = self.locate(index)
        plt.store(ref.at[at], values.astype(ref.dtype), mask=mask)

    def vector(self, ref: Ref) -> Array:
        column = span(0, self.columns)
        return plt.load(ref.at[column], mask=column < self.width, other=0)

    def mean(self, values: Array) -> Array:
        return values.sum(axis=1)[:, None] * (1 / self.width)

    def normalised(self, x: Array, index: Any, centred: bool, eps: float) -> tuple[Array, Array]:
        """Return the normalised tile, and the factor that it was scaled by."""
        y = jnp.where(self.locate(index)[1], x - self.mean(x), 0) if centred else x
        inverse = lax.rsqrt(self.mean(y * y) + eps)
        return y * inverse, inverse


@functools.partial(jax.jit, static_argnames="eps")
def fork(x: Array, weight: Array, bias: Array | None, eps: float) -> tuple[Array, Array]:
    """Normalise `x`, and copy it.

    cuBLAS adds the next branch to `x` in place, and XLA would read it again for a copy.
    """
    if x.shape[-1] > _MAX_WIDTH or not x.size:
        return plain.fork(x, weight, bias, eps)
    tiles, dtype = _Tiles.of(x, 4096), sum_dtype(x)

    def kernel(x: Ref, *refs: Ref) -> None:
        (*parameters, normed, copy), index = refs, pl.program_id(0)
        found, (scale, *shift) = tiles.load(x, index), (tiles.vector(ref).astype(dtype) for ref in parameters)
        y, _ = tiles.normalised(found.astype(dtype), index, bias is not None, eps)
        tiles.store(normed, index, sum(shift, y * scale))
        tiles.store(copy, index, found)

    inputs = [x.reshape(tiles[:2]), weight, *([] if bias is None else [bias])]
    warps = tiles.rows * tiles.columns // 512
    normed, copy = launch(kernel, inputs, inputs[:1] * 2, grid=(tiles.number,), name="norm_fork", warps=warps)
    return normed.reshape(x.shape), copy.reshape(x.shape)


@functools.partial(jax.jit, static_argnames="eps")
def backward(
    x: Array, weight: Array, bias: Array | None, eps: float, g: Array, bypass: Array
) -> tuple[Array, Array, Array | None]:
    """Read the activations once, where XLA does four times. A program keeps its own sums for dW and db."""
    if x.shape[-1] > _MAX_WIDTH or not x.size:
        return plain.backward(x, weight, bias, eps, g, bypass)
    tiles, dtype = _Tiles.of(x, 2048), sum_dtype(x)
    warps = min(16, tiles.rows * tiles.columns // 256)
    programs = min(_WARPS_IN_ALL // warps, pl.cdiv(tiles.number, 2))

    def kernel(x: Ref, g: Ref, bypass: Ref, weight: Ref, dx: Ref, sums: Ref) -> None:
        program, scale = pl.program_id(0), tiles.vector(weight).astype(dtype)

        def fetch(index: Array) -> list[Array]:
            return [tiles.load(ref, index) for ref in (x, g, bypass)]

        def add_tile(turn: Array, carry: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
            index = turn * programs + program
            (dw, db, fetched), upcoming = carry, fetch(index + programs)
            found, dy, extra = (tile.astype(dtype) for tile in fetched)
            (y, inverse), grad = tiles.normalised(found, index, bias is not None, eps), dy * scale
            grad -= 0 if bias is None else tiles.mean(grad)
            tiles.store(dx, index, (grad - y * tiles.mean(grad * y)) * inverse + extra)
            return dw + dy * y, db + dy, upcoming

        zeros, turns = jnp.zeros((tiles.rows, tiles.columns), dtype), jnp.int32(pl.cdiv(tiles.number, programs))
        *totals, _ = lax.fori_loop(jnp.int32(0), turns, add_tile, (zeros, zeros, fetch(program)))
        column = span(0, tiles.columns)
        for part, total in enumerate(totals):
            plt.store(sums.at[program, part, column], total.sum(axis=0), mask=column < tiles.width)

    inputs = [*(array.reshape(tiles[:2]) for array in (x, g, bypass)), weight]
    outputs = [inputs[0], jax.ShapeDtypeStruct((programs, 2, tiles.width), dtype)]
    dx, sums = launch(kernel, inputs, outputs, grid=(programs,), name="norm_backward", warps=warps)
    dw, db = sums.sum(axis=0)
    return dx.reshape(x.shape), dw.astype(weight.dtype), None if bias is None else db.astype(bias.dtype)
