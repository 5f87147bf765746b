"""The backward pass of `kernels/xla/gated.py` in one pass over memory, where XLA takes two. A program owns one row."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.triton.primitives import Ref, launch, span
from jsparse.kernels.xla import gated as plain

_PIECE, _WARPS = 256, 1


def backward(gate: plain.Gate, hidden: Array, weights: Array, g: Array) -> tuple[Array, Array]:
    if not 0 < hidden.size < 2**31:
        return plain.backward(gate, hidden, weights, g)
    width, dtype = g.shape[-1], sum_dtype(g)

    def kernel(hidden: Ref, weights: Ref, g: Ref, d_hidden: Ref, d_weights: Ref) -> None:
        row = pl.program_id(0)

        def add_piece(piece: Array, total: Array) -> Array:
            at = span(piece, _PIECE)

            def load(ref: Ref, start: int) -> Array:
                return plt.load(ref.at[row, start + at], mask=at < width, other=0).astype(dtype)

            (y, pull_back), dy = jax.vjp(gate, load(hidden, 0), load(hidden, width)), load(g, 0)
            for start, half in zip((0, width), pull_back(dy * weights[row]), strict=True):
                plt.store(d_hidden.at[row, start + at], half.astype(d_hidden.dtype), mask=at < width)
            return total + y * dy

        ends = jnp.int32(0), jnp.int32(pl.cdiv(width, _PIECE))
        d_weights[row] = lax.fori_loop(*ends, add_piece, jnp.zeros(_PIECE, dtype)).sum()

    inputs = [hidden.reshape(-1, 2 * width), weights.ravel(), g.reshape(-1, width)]
    d_hidden, d_weights = launch(kernel, inputs, inputs[:2], grid=(weights.size,), name="gated_backward", warps=_WARPS)
    return d_hidden.reshape(hidden.shape), d_weights.reshape(weights.shape)
