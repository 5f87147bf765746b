"""The dense method's product without the dense matrix.

A program owns one tile of the result. It expands each block of `W` from the bitmap in registers and hands it to the
tensor cores; a block without entries is skipped, with its part of `x`. Every tile of tokens expands the matrix again,
so this can pay only with few tokens, or where many blocks are empty.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.triton.chunk_tiles import both, fit, inside, load, span
from jsparse.kernels.triton.csr_dense import locate_entries
from jsparse.kernels.triton.launch import launch
from jsparse.layouts.csr import CSRPattern
from jsparse.layouts.csr_bitmap import WORD


def expanded_product(
    pattern: CSRPattern, values: Array, x: Array, *, transpose: bool, feature_major: bool, side: int, tokens: int
) -> Array:
    """`W`, or `W.T`, applied to the features of `x`, in blocks of `side` by `side`. Rows of `W` must be whole words."""
    assert pattern.bitmap is not None
    (n_rows, n_columns), feature_axis = pattern.shape, 0 if feature_major else 1
    n_out, n_in = (n_columns, n_rows) if transpose else (n_rows, n_columns)
    n_tokens, row_words = x.shape[1 - feature_axis], n_columns // WORD
    tokens = fit(tokens, n_tokens)

    def in_order(features: Any, tokens: Any) -> tuple[Any, Any]:
        return (features, tokens) if feature_major else (tokens, features)

    def kernel(words: Any, starts: Any, values: Any, x: Any, y: Any) -> None:
        tile, token = pl.program_id(0), span(pl.program_id(1), tokens)

        def add_block(step: Array, total: Array) -> Array:
            row, word = span(step if transpose else tile, side), span(tile if transpose else step, side // WORD)
            index = row[:, None] * row_words + word[None, :]
            mask = (row[:, None] < n_rows) & (word[None, :] < row_words)
            bits = plt.load(words.at[index], mask=mask, other=0)

            def multiply() -> Array:
                start = plt.load(starts.at[index], mask=mask, other=0)
                is_entry, place = locate_entries(bits, start)
                block = plt.load(values.at[place], mask=is_entry, other=0.0).astype(x.dtype).reshape(side, side)
                feature = span(step, side)
                part = load(x, *in_order(feature, token), *in_order(inside(feature, n_in), inside(token, n_tokens)))
                summed = in_order((0 if transpose else 1,), (feature_axis,))
                return total + lax.dot_general(
                    *in_order(block, part), (summed, ((), ())), preferred_element_type=jnp.float32
                )

            return lax.cond(jnp.max((bits != 0).astype(jnp.int32)) > 0, multiply, lambda: total)

        zeros = jnp.zeros(in_order(side, tokens), jnp.float32)
        total = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(n_in, side)), add_block, zeros)
        first, second = in_order(span(tile, side), token)
        mask = both(inside(first, y.shape[0]), inside(second, y.shape[1]), total.shape)
        plt.store(y.at[first[:, None], second[None, :]], total.astype(y.dtype), mask=mask)

    y = jax.ShapeDtypeStruct(in_order(n_out, n_tokens), x.dtype)
    grid = pl.cdiv(n_out, side), pl.cdiv(n_tokens, tokens)
    inputs = [pattern.bitmap.words, pattern.bitmap.starts, values, x]
    return launch(kernel, inputs, [y], grid=grid, name="csr_expand", warps=8 if tokens > 128 else 4)[0]
