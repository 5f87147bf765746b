"""Quantising each row by its own scale in one pass over memory, where XLA takes two. A program owns one row.

It holds the row in its registers. A long row that is also written unquantised goes in pieces instead, and comes back
from L2 to be quantised, which lets more programs share a core.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.dispatch import interpreted
from jsparse.kernels.triton.primitives import Ref, launch, span
from jsparse.kernels.xla import quantize as plain

_MAX_WIDTH, _PIECE = 32768, 4096


def quantize_rows(how: plain.RowQuantizer, arrays: Sequence[Array], width: int) -> list[Array]:
    rows, columns = len(arrays[0]), pl.next_power_of_2(width)
    if width > _MAX_WIDTH or width == 1 or max(array.size for array in arrays) >= 2**31 or not rows:
        return plain.quantize_rows(how, arrays, width)
    columns = min(columns, _PIECE) if how.keeps else columns
    pieces = pl.cdiv(width, columns)

    def kernel(*refs: Ref) -> None:
        row, inputs, (values, scales, *kept) = pl.program_id(0), refs[: len(arrays)], refs[len(arrays) :]

        def load(ref: Ref, piece: Array | int) -> list[Array]:
            at, starts = span(piece, columns), range(0, ref.shape[1], width)
            return [plt.load(ref.at[row, start + at], mask=at < width, other=0) for start in starts]

        def store(ref: Ref, piece: Array | int, parts: Sequence[Array]) -> None:
            at = span(piece, columns)
            for index, part in enumerate(parts):
                plt.store(ref.at[row, index * width + at], part, mask=at < width)

        def compute(piece: Array | int) -> Sequence[Array]:
            results = how.function(*(part for ref in inputs for part in load(ref, piece)))
            for ref, parts in zip(kept, results, strict=False):
                store(ref, piece, parts)
            return results[-1]

        def add_piece(piece: Array, largest: Array) -> Array:
            return plain.largest([largest, *compute(piece)])

        def quantize_piece(turn: Array, _: None) -> None:
            piece = pieces - 1 - turn
            store(values, piece, [how.quantized(part, scale) for part in load(kept[-1], piece)])

        if pieces == 1:
            parts = compute(0)
            scales[row, 0] = scale = how.scale_over(plain.largest(parts).max())
            return store(values, 0, [how.quantized(part, scale) for part in parts])
        ends = jnp.int32(0), jnp.int32(pieces)
        scales[row, 0] = scale = how.scale_over(lax.fori_loop(*ends, add_piece, jnp.zeros(columns, jnp.float32)).max())
        if not interpreted():  # A thread may read what another has written.
            plt.debug_barrier()
        lax.fori_loop(*ends, quantize_piece, None)

    outputs = jax.eval_shape(lambda arrays: plain.quantize_rows(how, arrays, width), arrays)
    warps = columns // 256 if how.keeps else max(columns // 1024, min(columns // 512, 4))
    return launch(kernel, arrays, outputs, grid=(rows,), name=how.name, warps=min(max(warps, 1), 16))
