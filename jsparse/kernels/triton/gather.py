"""Copying rows by their numbers, at the speed of the memory. A program owns a few rows of the result."""

import jax
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.triton.primitives import Ref, both, inside, launch, load, span
from jsparse.kernels.xla import gather as plain

_ROWS, _COLUMNS = 8, 512


def take_rows(x: Array, indices: Array) -> Array:
    count, width = indices.size, x.shape[-1]
    if x.ndim != 2 or not 0 < max(count, len(x)) * width < 2**31:
        return plain.take_rows(x, indices)

    def kernel(x: Ref, indices: Ref, y: Ref) -> None:
        tile, piece = pl.program_id(0) // pieces, pl.program_id(0) % pieces
        rows, columns = span(tile, _ROWS), span(piece, _COLUMNS)
        sources = plt.load(indices.at[rows], mask=rows < count, other=x.shape[0])
        values = load(x, sources, columns, sources < x.shape[0], inside(columns, width))
        mask = both(inside(rows, count), inside(columns, width), values.shape)
        plt.store(y.at[rows[:, None], columns[None, :]], values, mask=mask)

    pieces, y = pl.cdiv(width, _COLUMNS), jax.ShapeDtypeStruct((count, width), x.dtype)
    (rows,) = launch(kernel, [x, indices.ravel()], [y], grid=(pl.cdiv(count, _ROWS) * pieces,), name="take_rows")
    return rows.reshape(*indices.shape, width)
