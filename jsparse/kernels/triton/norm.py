"""A norm's backward pass in one kernel, where XLA reads the activations four times."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.triton.launch import launch
from jsparse.kernels.xla import norm as plain
from jsparse.layouts.chunks import sum_dtype

_TILE, _PROGRAMS, _MAX_WIDTH = 2048, 528, 8192


@functools.partial(jax.jit, static_argnames="eps")
def backward(
    x: Array, weight: Array, bias: Array | None, eps: float, g: Array, bypass: Array
) -> tuple[Array, Array, Array | None]:
    """A program takes whole rows, so their statistics stay in registers, and keeps its own sums for dW and db."""
    width, dtype = x.shape[-1], sum_dtype(x)
    if width > _MAX_WIDTH or not x.size:
        return plain.backward(x, weight, bias, eps, g, bypass)
    n_rows, columns = x.size // width, pl.next_power_of_2(width)
    rows = max(1, _TILE // columns)
    tiles = pl.cdiv(n_rows, rows)
    programs = min(_PROGRAMS, pl.cdiv(tiles, 2))

    def kernel(x: Any, g: Any, bypass: Any, weight: Any, dx: Any, sums: Any) -> None:
        program, column = pl.program_id(0), jnp.arange(columns, dtype=jnp.int32)
        scale = plt.load(weight.at[column], mask=column < width, other=0).astype(dtype)

        def mean(values: Array) -> Array:
            return values.sum(axis=1)[:, None] * (1 / width)

        def add_tile(turn: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
            row = (turn * programs + program) * rows + jnp.arange(rows, dtype=jnp.int32)
            at, mask = (row[:, None], column[None, :]), (row[:, None] < n_rows) & (column[None, :] < width)
            y, dy, extra = (plt.load(ref.at[at], mask=mask, other=0).astype(dtype) for ref in (x, g, bypass))
            slope = dy * scale
            if bias is not None:
                y, slope = jnp.where(mask, y - mean(y), 0), slope - mean(slope)
            inverse = lax.rsqrt(mean(y * y) + eps)
            y *= inverse
            plt.store(dx.at[at], ((slope - y * mean(slope * y)) * inverse + extra).astype(dx.dtype), mask=mask)
            return totals[0] + dy * y, totals[1] + dy

        zeros = jnp.zeros((rows, columns), dtype)
        totals = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(tiles, programs)), add_tile, (zeros, zeros))
        for part, total in enumerate(totals):
            plt.store(sums.at[program, part, column], total.sum(axis=0), mask=column < width)

    inputs = [*(array.reshape(n_rows, width) for array in (x, g, bypass)), weight]
    outputs = [inputs[0], jax.ShapeDtypeStruct((programs, 2, width), dtype)]
    dx, sums = launch(kernel, inputs, outputs, grid=(programs,), name="norm_backward", warps=max(4, columns // 512))
    dw, db = sums.sum(axis=0)
    return dx.reshape(x.shape), dw.astype(weight.dtype), None if bias is None else db.astype(bias.dtype)
