"""Chunk kernels for Hopper cards; `kernels/xla/chunk.py` describes the arguments.

TMA and wgmma take 16-bit operands in whole blocks. Anything else is first copied into that form, which is right but
slow, so the dispatch comes here with it only when the caller named this back end.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.choice import ATOM, Problem, mosaic_tiles
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.kernels.mosaic.chunk_dw import dw_with_tiles
from jsparse.kernels.mosaic.chunk_dx import dx_with_tiles
from jsparse.kernels.mosaic.launch import one_by_one
from jsparse.kernels.mosaic.operands import LEFT_TERMS, RIGHT_TERMS, bfloat16_terms, pad_to_blocks


def accumulate_dw(pool: Array, g: Array, x: Array, chunks: ActiveChunks, *, bias: bool) -> Array:
    size = pool.shape[1]
    problem = _checked(Problem(len(g), g.shape[1], x.shape[1], size, x.dtype, pool.dtype))
    product = functools.partial(dw_with_tiles, **mosaic_tiles("dw", problem))
    if problem._replace(tokens=ATOM).suits_mosaic:
        return one_by_one(product, bias=bias)(pool, pad_to_blocks(g, 0), pad_to_blocks(x, 0), chunks)

    x = jnp.pad(x, ((0, 0), (0, int(bias))), constant_values=1)
    n_chunks, lines = g.shape[1] // size, x.shape[1]
    x = pad_to_blocks(bfloat16_terms(x, RIGHT_TERMS, axis=0), 0, 1)
    g = pad_to_blocks(bfloat16_terms(g, LEFT_TERMS, axis=0).reshape(-1, n_chunks, size), 0, 2).reshape(len(x), -1)
    sums = jnp.zeros_like(pool, shape=(n_chunks * x.shape[1], g.shape[1] // n_chunks))
    sums = one_by_one(product, bias=False)(sums, g, x, chunks._replace(table=chunks.table.at[:, 2].set(0)))
    sums = sums.reshape(n_chunks, x.shape[1], -1)[:, :lines, :size].reshape(-1, size)
    # After the active chunks come zeros, which change nothing where they land.
    return pool.at[chunks.table[chunks.layers[0], 2] + jnp.arange(len(sums))].add(sums, mode="drop")


def sparse_dx(g: Array, weight: Array, chunks: ActiveChunks, *, chunk_size: int) -> Array:
    (tokens, n_out), width = g.shape, weight.shape[1]
    problem = _checked(Problem(tokens, n_out, width, chunk_size, g.dtype, sum_dtype(g)))
    left = pad_to_blocks(bfloat16_terms(g.reshape(tokens, -1, chunk_size), LEFT_TERMS, axis=2), 0, 2)
    right = pad_to_blocks(bfloat16_terms(weight.reshape(-1, chunk_size, width), RIGHT_TERMS, axis=1), 1, 2)
    product = one_by_one(dx_with_tiles, chunk_size=left.shape[2], dtype=g.dtype, **mosaic_tiles("dx", problem))
    return product(left.reshape(len(left), -1), right.reshape(-1, right.shape[2]), chunks)[:tokens, :width]


def _checked(problem: Problem) -> Problem:
    for dtype in (problem.dtype, problem.sum_dtype):
        if dtype.name not in ("bfloat16", "float16", "float32"):
            raise ValueError(f"implementation 'mosaic' cannot multiply {dtype.name}; use float32, or leave it out")
    return problem
