"""dX from the active chunks only."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.kernels.triton.chunk_tiles import (
    Layer,
    Ref,
    both,
    dot,
    fit,
    inside,
    load,
    settings_for,
    span,
)
from jsparse.kernels.triton.launch import launch


def sparse_dx(g: Array, weight: Array, chunks: ActiveChunks, *, chunk_size: int) -> Array:
    return dx_with_tiles(g, weight, chunks, chunk_size=chunk_size, **settings_for("dx", g))


@functools.partial(jax.jit, static_argnames=["chunk_size", "rows", "columns", "tokens", "warps", "stages"])
def dx_with_tiles(
    g: Array,
    weight: Array,
    chunks: ActiveChunks,
    *,
    chunk_size: int,
    rows: int,
    columns: int,
    tokens: int,
    warps: int,
    stages: int,
) -> Array:
    """A program owns one tile of dX and sums over the active rows, reading no others."""
    n_tokens, width = len(g), weight.shape[1]
    rows, columns, tokens = fit(rows, g.shape[1]), fit(columns, width), fit(tokens, n_tokens)

    def kernel(g: Ref, weight: Ref, ids: Ref, table: Ref, layers: Ref, dx: Ref) -> None:
        layer = Layer(ActiveChunks(ids, table, layers), 0, chunk_size)
        token, column = span(pl.program_id(0), tokens), span(pl.program_id(1), columns)
        token_mask, column_mask = inside(token, n_tokens), inside(column, width)

        def add_rows(index: Array, total: Array) -> Array:
            tile = layer.tile(index, rows)
            left = load(g, token, tile.rows, token_mask, None if chunk_size % rows == 0 else tile.real)
            return total + dot(left, load(weight, tile.rows, column, None, column_mask), over=1)

        total = lax.fori_loop(0, layer.tiles(rows), add_rows, jnp.zeros((tokens, columns), sum_dtype(g)))
        mask = both(token_mask, column_mask, total.shape)
        plt.store(dx.at[token[:, None], column[None, :]], total.astype(dx.dtype), mask=mask)

    dx = jax.ShapeDtypeStruct((n_tokens, width), g.dtype)
    grid = pl.cdiv(n_tokens, tokens), pl.cdiv(width, columns)
    return launch(kernel, [g, weight, *chunks], [dx], grid=grid, name="chunk_dx", warps=warps, stages=stages)[0]
