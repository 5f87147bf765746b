"""An elementwise rule on the pool and the active rows of full-size arrays, in place."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.chunk_operands import ActiveChunks, LayerArrays, RowUpdate
from jsparse.kernels.dispatch import interpreted
from jsparse.kernels.triton.chunk_tiles import (
    Layer,
    Ref,
    both,
    fit,
    inside,
    settings_for,
    span,
)
from jsparse.kernels.triton.launch import launch


@functools.partial(jax.jit, static_argnames="rule")
def map_active(
    rule: RowUpdate, pool: Array, chunks: ActiveChunks, layers: list[LayerArrays], coefficients: Array
) -> tuple[Array, list[LayerArrays]]:
    """One launch serves all of `layers`. A job reads a tile of each array, applies the rule and writes it back."""
    settings = settings_for("map", pool)
    programs, height = settings["programs"], settings["rows"]
    inputs, structure = jax.tree.flatten((pool, chunks, layers, coefficients))
    places = jax.tree.unflatten(structure, range(len(inputs)))
    written_places = [[part[: rule.written] for part in layer] for layer in places[2]]
    changed = [places[0]] * rule.writes_pool + jax.tree.leaves(written_places)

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
        layer = Layer(chunks, member, pool.shape[1], width + len(arrays) - 1)

        def update(is_bias: int, chunk: Array, in_pool: tuple[Array, ...], at: tuple[Array, ...], mask: Array) -> None:
            numbers = [coefficients[k, is_bias, chunk] for k in range(coefficients.shape[0])]
            pooled, rows = rule.apply(
                plt.load(pool.at[in_pool], mask=mask, other=0),
                [plt.load(array.at[at], mask=mask, other=0) for array in arrays[is_bias]],
                numbers if is_bias else [number[:, None] for number in numbers],
            )
            if rule.writes_pool:
                plt.store(pool.at[in_pool], pooled.astype(pool.dtype), mask=mask)
            for array, new in zip(arrays[is_bias][: rule.written], rows, strict=True):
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
            update(0, tile.chunk, in_pool, (rows[:, None], column[None, :]), mask)
            if len(arrays) > 1:
                biases = functools.partial(update, 1, tile.chunk, (tile.line + width, tile.lane), (rows,), tile.real)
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
