"""Chunk kernels for NVIDIA GPUs; `kernels/xla/chunk.py` describes the arguments.

Each kernel treats a layer's active rows as one gathered matrix and cuts it into tiles, so a tile may span several
chunks and any chunk size works. How many rows there are is known only at run time, so a fixed number of programs share
the tiles.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.chunk_operands import ActiveChunks, LayerArrays, RowUpdate
from jsparse.kernels.dispatch import interpreted
from jsparse.kernels.triton.primitives import (
    MIN_DOT,
    Ref,
    both,
    ceil_div,
    dot,
    fit,
    inside,
    launch,
    load,
    span,
)

_MAX_SPLITS = 16
_WAVES = 4


class _Rows(NamedTuple):
    """A tile of active rows. Past the last one, `rows` repeats rows that exist, so loads need no mask."""

    rows: Array
    chunk: Array
    line: Array
    lane: Array
    real: Array


class _Layer:
    """One layer's entry of the selection, read inside a kernel."""

    def __init__(self, chunks: ActiveChunks, member: int, chunk_size: int, lines: int = 0) -> None:
        layer = chunks.layers[member]
        self.first, self.count, self.start, self.offset = (chunks.table[layer, field] for field in range(4))
        self.ids, self.chunk_size, self.lines = chunks.ids, chunk_size, lines

    def tiles(self, height: int) -> Array:
        return ceil_div(self.count * self.chunk_size, height)

    def tile(self, index: Array, height: int) -> _Rows:
        size = jnp.int32(self.chunk_size)
        place = span(index, height)
        slot = lax.div(place, size)
        lane = _runs_of(lax.rem(place, size), math.gcd(self.chunk_size, height))
        chunk = self.ids[self.first + jnp.minimum(slot, self.count - 1)]
        rows = _runs_of((chunk - self.offset) * size + lane, math.gcd(self.chunk_size, height))
        return _Rows(rows, chunk, self.start + slot * self.lines, lane, slot < self.count)


def _tiles(kernel: str, operand: Array) -> dict[str, int]:
    """Return the table's settings for 16-bit operands, or those for wider ones, which take more shared memory."""
    return dispatch.tiles("chunk")[kernel if operand.dtype.itemsize == 2 or kernel == "map" else f"{kernel}_wide_type"]


def _runs_of(indices: Array, length: int) -> Array:
    """Tell Triton that `indices` come in aligned runs of consecutive values, so that it emits wide loads."""
    return plt.max_contiguous(pl.multiple_of(indices, (length,)), (length,))


def accumulate_dw(pool: Array, g: Array, x: Array, chunks: ActiveChunks, *, bias: bool) -> Array:
    return dw_with_tiles(pool, g, x, chunks, bias=bias, **_tiles("dw", x))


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
    """Add dW and db to the pool.

    A job is one tile of either, over a share of the tokens, which its neighbours find in L2.

    Few active chunks give few tiles, so the tokens are split until every program has a job. The jobs then leave their
    sums in scratch memory, and a second kernel adds those to the pool. Atomic adds would save that launch, but Pallas
    fences each one, which costs more, and their order would vary from run to run.
    """
    n_tokens, width = x.shape
    rows, columns, tokens = fit(rows, g.shape[1]), fit(columns, width), fit(tokens, n_tokens)
    steps, column_tiles = pl.cdiv(n_tokens, tokens), pl.cdiv(width, columns)
    most_splits = min(_MAX_SPLITS, steps)
    slots = min(_WAVES * programs, pl.cdiv(g.shape[1], rows) * (column_tiles + bias) * most_splits)

    def plan(*selection: Ref) -> tuple[_Layer, Array, Array, Array]:
        layer = _Layer(ActiveChunks(*selection), 0, pool.shape[1], width + bias)
        n_tiles = layer.tiles(rows) * (column_tiles + bias)
        return layer, layer.tiles(rows), n_tiles, _best_split(n_tiles, steps, most_splits, programs, slots)

    def add_to_pool(pool: Ref, tile: _Rows, column_tile: Array, column: Array, values: Array) -> None:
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

            def sum_steps(load_right: Callable[[Array], Array], n: int) -> None:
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
                sum_steps(lambda t: load(x, t, column, inside(t, n_tokens), inside(column, width)), columns)

            if bias:  # db is a matmul with ones, because Triton prefetches only the loads that feed a matmul.
                ones = functools.partial(sum_steps, lambda _: jnp.ones((tokens, MIN_DOT), x.dtype), MIN_DOT)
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
    """Choose how many shares of the tokens to make, so that the last program ends soonest and each job has a slot."""
    splits = jnp.minimum(1 + span(0, _MAX_SPLITS), most)
    splits = jnp.where(n_tiles * splits <= slots, splits, 1)
    # Counted in steps: a job takes about 6 to fill its pipeline and store its sum, and a share 1/2 to be added up.
    time = 2 * ceil_div(n_tiles * splits, programs) * (lax.div(steps + splits - 1, splits) + 6) + splits
    return jnp.min(jnp.where(time == jnp.min(time), splits, most))


def sparse_dx(g: Array, weight: Array, chunks: ActiveChunks, *, chunk_size: int) -> Array:
    return dx_with_tiles(g, weight, chunks, chunk_size=chunk_size, **_tiles("dx", g))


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
    """Compute dX. A program owns one tile of it and sums over the active rows, reading no others."""
    n_tokens, width = len(g), weight.shape[1]
    rows, columns, tokens = fit(rows, g.shape[1]), fit(columns, width), fit(tokens, n_tokens)

    def kernel(g: Ref, weight: Ref, ids: Ref, table: Ref, layers: Ref, dx: Ref) -> None:
        layer = _Layer(ActiveChunks(ids, table, layers), 0, chunk_size)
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


@functools.partial(jax.jit, static_argnames="update")
def map_active(
    update: RowUpdate, pool: Array, chunks: ActiveChunks, layers: list[LayerArrays], coefficients: Array
) -> tuple[Array, list[LayerArrays]]:
    """Update all of `layers` in one launch. A job reads a tile of each array, applies the update and writes it back."""
    settings = _tiles("map", pool)
    programs, height = settings["programs"], settings["rows"]
    inputs, structure = jax.tree.flatten((pool, chunks, layers, coefficients))
    places = jax.tree.unflatten(structure, range(len(inputs)))
    written_places = [[part[: update.written] for part in layer] for layer in places[2]]
    changed = jax.tree.leaves([places[0] if update.writes_pool else None, written_places])

    def kernel(*refs: Ref) -> None:
        current = list(refs[: len(inputs)])
        for place, output in zip(changed, refs[len(inputs) :], strict=True):
            current[place] = output
        pool, chunks, layers, coefficients = jax.tree.unflatten(structure, current)
        run = functools.partial(map_layer, pl.program_id(0), pool, chunks, coefficients)
        for member, arrays in enumerate(layers):
            pl.when(pl.program_id(1) == member)(functools.partial(run, member, arrays))

    def map_layer(
        program: Array, pool: Ref, chunks: ActiveChunks, coefficients: Ref, member: int, arrays: list[list[Ref]]
    ) -> None:
        width = arrays[0][0].shape[1]
        columns = fit(settings["columns"], width)
        column_tiles = jnp.int32(pl.cdiv(width, columns))
        layer = _Layer(chunks, member, pool.shape[1], width + len(arrays) - 1)

        def apply(is_bias: int, chunk: Array, in_pool: tuple[Array, ...], at: tuple[Array, ...], mask: Array) -> None:
            numbers = [coefficients[k, is_bias, chunk] for k in range(coefficients.shape[0])]
            pooled, rows = update.apply(
                plt.load(pool.at[in_pool], mask=mask, other=0),
                [plt.load(array.at[at], mask=mask, other=0) for array in arrays[is_bias]],
                numbers if is_bias else [number[:, None] for number in numbers],
            )
            if update.writes_pool:
                plt.store(pool.at[in_pool], pooled.astype(pool.dtype), mask=mask)
            for array, new in zip(arrays[is_bias][: update.written], rows, strict=True):
                plt.store(array.at[at], new.astype(array.dtype), mask=mask)

        @pl.loop(program, layer.tiles(height) * column_tiles, step=programs)
        def _job(job: Array) -> None:
            tile = layer.tile(lax.div(job, column_tiles), height)
            rows = tile.rows
            if interpreted():  # Its masked store writes the old value back, so a repeated row would undo the update.
                rows = jnp.where(tile.real, rows, arrays[0][0].shape[0])
            column = span(lax.rem(job, column_tiles), columns)
            mask = both(tile.real, inside(column, width), (height, columns))
            in_pool = tile.line[:, None] + column, tile.lane[:, None]
            apply(0, tile.chunk, in_pool, (rows[:, None], column[None, :]), mask)
            if len(arrays) > 1:
                biases = functools.partial(apply, 1, tile.chunk, (tile.line + width, tile.lane), (rows,), tile.real)
                pl.when(lax.rem(job, column_tiles) == 0)(biases)

    outputs = launch(
        kernel,
        inputs,
        [inputs[place] for place in changed],
        grid=(programs, len(layers)),
        name="chunk_map",
        warps=settings["warps"],
        in_place={place: output for output, place in enumerate(changed)},
    )
    results = dict(zip(changed, outputs, strict=True))
    return results.get(places[0], pool), jax.tree.map(results.__getitem__, written_places)
