"""dW and db of the active chunks, added to the pool."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.kernels.triton.chunk_tiles import (
    MIN_DOT,
    Layer,
    Ref,
    Rows,
    both,
    ceil_div,
    dot,
    fit,
    inside,
    load,
    settings_for,
    span,
)
from jsparse.kernels.triton.launch import launch

_MAX_SPLITS = 16
_WAVES = 4


def accumulate_dw(pool: Array, g: Array, x: Array, chunks: ActiveChunks, *, bias: bool) -> Array:
    return dw_with_tiles(pool, g, x, chunks, bias=bias, **settings_for("dw", x))


@functools.partial(jax.jit, static_argnames=["bias", "rows", "columns", "tokens", "programs", "warps", "stages"])
def dw_with_tiles(
    pool: Array,
    g: Array,
    x: Array,
    chunks: ActiveChunks,
    *,
    bias: bool,
    rows: int,
    columns: int,
    tokens: int,
    programs: int,
    warps: int,
    stages: int,
) -> Array:
    """A job is one tile of dW, or of db, over a share of the tokens. Neighbouring jobs read the same tokens, from L2.

    Few active chunks give few tiles, so the tokens are split until every program has a job. The jobs then leave their
    sums in scratch memory, and a second kernel adds those to the pool. Atomic adds would save that launch, but Pallas
    fences each one, which costs more, and their order would vary from run to run.
    """
    n_tokens, width = x.shape
    rows, columns, tokens = fit(rows, g.shape[1]), fit(columns, width), fit(tokens, n_tokens)
    steps, column_tiles = pl.cdiv(n_tokens, tokens), pl.cdiv(width, columns)
    most_splits = min(_MAX_SPLITS, steps)
    slots = min(_WAVES * programs, pl.cdiv(g.shape[1], rows) * (column_tiles + bias) * most_splits)

    def plan(*selection: Ref) -> tuple[Layer, Array, Array, Array]:
        layer = Layer(ActiveChunks(*selection), 0, pool.shape[1], width + bias)
        n_tiles = layer.tiles(rows) * (column_tiles + bias)
        return layer, layer.tiles(rows), n_tiles, _best_split(n_tiles, steps, most_splits, programs, slots)

    def add_to_pool(pool: Ref, tile: Rows, column_tile: Array, column: Array, values: Array) -> None:
        """`column` counts within the tile. The tile after the last of dW is db, whose first column is the last line."""
        line = jnp.minimum(column_tile * columns, width) + column
        mask = both(tile.real, line < width + (column_tile == column_tiles).astype(jnp.int32), values.shape)
        target = pool.at[tile.line[:, None] + line, tile.lane[:, None]]
        plt.store(target, plt.load(target, mask=mask, other=0) + values, mask=mask)

    def in_scratch(scratch: Ref, job: Array, column: Array) -> Ref:
        return scratch.at[span(job, rows)[:, None], column[None, :]]

    def multiply(g: Ref, x: Ref, ids: Ref, table: Ref, layers: Ref, _: Ref, pool: Ref, scratch: Ref) -> None:
        layer, row_tiles, n_tiles, splits = plan(ids, table, layers)

        @pl.loop(pl.program_id(0), n_tiles * splits, step=programs)
        def _job(job: Array) -> None:
            split, column_tile = lax.div(job, n_tiles), lax.div(lax.rem(job, n_tiles), row_tiles)
            tile, column = layer.tile(lax.rem(job, row_tiles), rows), span(column_tile, columns)

            def sum_products(load_right: Callable[[Array], Array], n: int) -> None:
                def add_step(step: Array, total: Array) -> Array:
                    token = span(step, tokens)
                    left = load(g, token, tile.rows, inside(token, n_tokens), None)
                    return total + dot(left, load_right(token), over=0)

                bounds = lax.div(split * steps, splits), lax.div((split + 1) * steps, splits)
                total = lax.fori_loop(*bounds, add_step, jnp.zeros((rows, n), pool.dtype))
                pl.when(splits == 1)(lambda: add_to_pool(pool, tile, column_tile, span(0, n), total))
                pl.when(splits > 1)(lambda: plt.store(in_scratch(scratch, job, span(0, n)), total))

            @pl.when(column_tile < column_tiles)
            def _weights() -> None:
                sum_products(lambda t: load(x, t, column, inside(t, n_tokens), inside(column, width)), columns)

            if bias:  # db is a product with ones, because Triton prefetches only the loads that feed a product.
                ones = functools.partial(sum_products, lambda _: jnp.ones((tokens, MIN_DOT), x.dtype), MIN_DOT)
                pl.when(column_tile == column_tiles)(ones)

    def gather(scratch: Ref, ids: Ref, table: Ref, layers: Ref, _: Ref, pool: Ref) -> None:
        layer, row_tiles, n_tiles, splits = plan(ids, table, layers)
        strips = jnp.int32(columns // MIN_DOT)

        @pl.loop(pl.program_id(0), jnp.where(splits > 1, n_tiles * strips, 0), step=_WAVES * programs)
        def _strip(job: Array) -> None:
            index, column = lax.div(job, strips), span(lax.rem(job, strips), MIN_DOT)
            total = jnp.zeros((rows, MIN_DOT), pool.dtype)
            for split in range(most_splits):  # Unrolled, so that all loads are in flight at once.
                exists = jnp.broadcast_to(split < splits, total.shape)
                total += plt.load(in_scratch(scratch, split * n_tiles + index, column), mask=exists, other=0)
            add_to_pool(pool, layer.tile(lax.rem(index, row_tiles), rows), lax.div(index, row_tiles), column, total)

    outputs = [pool, jax.ShapeDtypeStruct((slots * rows, columns), pool.dtype)]
    settings: dict[str, Any] = {"grid": (programs,), "warps": warps, "stages": stages}
    pool, scratch = launch(multiply, [g, x, *chunks, pool], outputs, name="chunk_dw", in_place={5: 0}, **settings)
    if most_splits == 1:
        return pool
    grid = (_WAVES * programs,)
    return launch(gather, [scratch, *chunks, pool], [pool], grid=grid, name="chunk_dw_sum", in_place={4: 0})[0]


def _best_split(n_tiles: Array, steps: int, most: int, programs: int, slots: int) -> Array:
    """Into how many shares to cut the tokens so that the last program ends soonest, with a slot for every job."""
    splits = jnp.minimum(1 + span(0, _MAX_SPLITS), most)
    splits = jnp.where(n_tiles * splits <= slots, splits, 1)
    # Counted in steps: a job takes about 6 to fill its pipeline and store its sum, and a share 1/2 to be added up.
    time = 2 * ceil_div(n_tiles * splits, programs) * (lax.div(steps + splits - 1, splits) + 6) + splits
    return jnp.min(jnp.where(time == jnp.min(time), splits, most))
