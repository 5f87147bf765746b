"""A function of whole rows in one pass over memory. A program holds one row of every array in its registers.

XLA takes two passes for a result that is scaled by its row's largest value.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.triton.chunk_tiles import Ref, span
from jsparse.kernels.triton.launch import launch
from jsparse.kernels.xla import rows as plain

_MAX_WIDTH, _MAX_WARPS, _PER_THREAD = 32768, 16, 16


def map_rows(function: plain.RowFunction, arrays: Sequence[Array], width: int, name: str) -> list[Array]:
    rows, columns = len(arrays[0]), pl.next_power_of_2(width)
    if width > _MAX_WIDTH or width == 1 or max(array.size for array in arrays) >= 2**31 or not rows:
        return plain.map_rows(function, arrays, width, name)

    def kernel(*refs: Ref) -> None:
        row, column = pl.program_id(0), span(0, columns)

        def load(ref: Ref, start: int) -> Array:
            return plt.load(ref.at[row, start + column], mask=column < width, other=0)[None]

        parts = [load(ref, start) for ref in refs[: len(arrays)] for start in range(0, ref.shape[1], width)]
        for ref, result in zip(refs[len(arrays) :], function(*parts), strict=True):
            for index, part in enumerate(result):
                place = span(0, part.shape[1])
                plt.store(ref.at[row, index * width + place], jnp.squeeze(part, 0), mask=place < width)

    outputs = jax.eval_shape(lambda arrays: plain.map_rows(function, arrays, width, name), arrays)
    warps = min(max(columns // (32 * _PER_THREAD), 1), _MAX_WARPS)
    return launch(kernel, arrays, outputs, grid=(rows,), name=name, warps=warps)
