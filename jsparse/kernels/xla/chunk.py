"""Chunk kernels as loops that run once for each active chunk, so that the rest costs nothing on any device."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels.row_rule import LayerArrays, RowRule
from jsparse.layouts.chunks import ActiveChunks, sum_dtype


@functools.partial(jax.jit, static_argnames="bias")
def accumulate_dw(pool: Array, g: Array, x: Array, chunks: ActiveChunks, *, bias: bool) -> Array:
    """Add the active chunks' dW, and db if `bias`, to `pool`. `g` is `[tokens, out]` and `x` is `[tokens, in]`."""
    first, count, start, offset = chunks.table[chunks.layers[0]]
    size, lines = pool.shape[1], x.shape[1] + bias

    def add_chunk(slot: Array, pool: Array) -> Array:
        g_chunk = lax.dynamic_slice_in_dim(g, (chunks.ids[first + slot] - offset) * size, size, axis=1)
        block = jnp.matmul(g_chunk.T, x, preferred_element_type=pool.dtype).T
        if bias:
            block = jnp.concatenate([block, g_chunk.sum(axis=0, keepdims=True, dtype=pool.dtype)])
        line = start + slot * lines
        return lax.dynamic_update_slice_in_dim(pool, lax.dynamic_slice_in_dim(pool, line, lines) + block, line, 0)

    return lax.fori_loop(0, count, add_chunk, pool)


@functools.partial(jax.jit, static_argnames="chunk_size")
def sparse_dx(g: Array, weight: Array, chunks: ActiveChunks, *, chunk_size: int) -> Array:
    """`g @ weight` over the active chunks only: `[tokens, out]`, `[out, in]` -> `[tokens, in]`."""
    first, count, _, offset = chunks.table[chunks.layers[0]]
    dtype = sum_dtype(g)

    def add_chunk(slot: Array, dx: Array) -> Array:
        row = (chunks.ids[first + slot] - offset) * chunk_size
        g_chunk = lax.dynamic_slice_in_dim(g, row, chunk_size, axis=1)
        return dx + jnp.matmul(g_chunk, lax.dynamic_slice_in_dim(weight, row, chunk_size), preferred_element_type=dtype)

    return lax.fori_loop(0, count, add_chunk, jnp.zeros_like(g, dtype, (len(g), weight.shape[1]))).astype(g.dtype)


def map_active(
    rule: RowRule, pool: Array, chunks: ActiveChunks, layers: list[LayerArrays], coefficients: Array
) -> tuple[Array, list[LayerArrays]]:
    """Apply `rule` in place to the active rows of `layers`; gives the pool and the arrays that it wrote.

    `coefficients` is `[n, 2, chunks]`: `n` numbers for each chunk's weights, and `n` for its biases.
    """
    results = []
    for member, arrays in enumerate(layers):
        pool, written = _map_layer(rule, pool, chunks.ids, chunks.table[chunks.layers[member]], arrays, coefficients)
        results.append(written)
    return pool, results


@functools.partial(jax.jit, static_argnames="rule")
def _map_layer(
    rule: RowRule, pool: Array, ids: Array, entry: Array, arrays: LayerArrays, coefficients: Array
) -> tuple[Array, LayerArrays]:
    first, count, start, offset = entry
    size, width = pool.shape[1], arrays[0][0].shape[1]
    lines = width + len(arrays) - 1

    def read(slot: Array, pool: Array, written: LayerArrays) -> tuple[Array, LayerArrays]:
        row = (ids[first + slot] - offset) * size
        current = [[*new, *part[rule.written :]] for new, part in zip(written, arrays, strict=True)]
        rows = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, row, size), current)
        return lax.dynamic_slice_in_dim(pool, start + slot * lines, lines), rows

    def update_chunk(slot: Array, carry: tuple) -> tuple:
        pool, written, (block, rows) = carry
        chunk = ids[first + slot]
        pieces = [block[:width].T, *block[width:]]
        results = [rule.apply(pieces[i], rows[i], list(coefficients[:, i, chunk])) for i in range(len(arrays))]
        if rule.writes_pool:
            block = jnp.column_stack([pooled for pooled, _ in results]).T
            pool = lax.dynamic_update_slice_in_dim(pool, block.astype(pool.dtype), start + slot * lines, 0)
        written = jax.tree.map(
            lambda array, new: lax.dynamic_update_slice_in_dim(
                array, new.astype(array.dtype), (chunk - offset) * size, 0
            ),
            written,
            [list(new) for _, new in results],
        )
        # A chunk is read one iteration early. XLA copies whole arrays if one iteration reads them and then writes.
        return pool, written, read(slot + 1, pool, written)

    written = [part[: rule.written] for part in arrays]
    return lax.fori_loop(0, count, update_chunk, (pool, written, read(jnp.int32(0), pool, written)))[:2]
