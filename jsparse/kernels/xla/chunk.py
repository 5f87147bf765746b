"""Chunk kernels as loops over the active chunks, so that the rest costs nothing on any device."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels.array_types import sum_dtype
from jsparse.kernels.chunk_operands import ActiveChunks, LayerArrays, RowUpdate

_ROWS = 64  # Smaller chunks are gathered up to this many rows. On a CPU, taller matmuls gain little more.


@functools.partial(jax.jit, static_argnames="bias")
def accumulate_dw(pool: Array, g: Array, x: Array, chunks: ActiveChunks, *, bias: bool) -> Array:
    """Add the active chunks' dW, and db if `bias`, to `pool`. `g` is `[tokens, out]` and `x` is `[tokens, in]`."""
    size, lines, start = pool.shape[1], x.shape[1] + bias, chunks.table[chunks.layers[0], 2]
    g = g.reshape(len(g), -1, size)

    def add_group(slots: Array, ids: Array, real: Array, pool: Array) -> Array:
        left = jnp.take(g, ids, axis=1, mode="clip").transpose(1, 2, 0).reshape(-1, len(g))
        block = jnp.matmul(left, x, preferred_element_type=pool.dtype)
        if bias:
            block = jnp.column_stack([block, left.sum(axis=1, dtype=pool.dtype)])
        # XLA would fold a plain `block.T` into the matmul, which then transposes all of `x` in every turn.
        block = block.reshape(-1, size, lines).mT
        places = jnp.where(real, start + slots * lines, len(pool))[:, None]
        return lax.scatter_add(pool, places, block, lax.ScatterDimensionNumbers((1, 2), (), (0,)), mode="drop")

    return _over_groups(add_group, pool, chunks, g.shape)


@functools.partial(jax.jit, static_argnames="chunk_size")
def sparse_dx(g: Array, weight: Array, chunks: ActiveChunks, *, chunk_size: int) -> Array:
    """Compute `g @ weight` over the active chunks only: `[tokens, out]`, `[out, in]` -> `[tokens, in]`."""
    tokens, width = len(g), weight.shape[1]
    g, weight = g.reshape(tokens, -1, chunk_size), weight.reshape(-1, chunk_size, width)

    def add_group(_: Array, ids: Array, real: Array, dx: Array) -> Array:
        left = jnp.where(real[:, None], jnp.take(g, ids, axis=1, mode="clip"), 0).reshape(tokens, -1)
        right = jnp.take(weight, ids, axis=0, mode="clip").reshape(-1, width)
        return dx + jnp.matmul(left, right, preferred_element_type=dx.dtype)

    zeros = jnp.zeros_like(g, sum_dtype(g), (tokens, width))
    return _over_groups(add_group, zeros, chunks, g.shape).astype(g.dtype)


def _over_groups(work: Callable[..., Array], total: Array, chunks: ActiveChunks, shape: tuple[int, ...]) -> Array:
    """Fold `work(slots, ids, real, total)` over groups of active chunks. The last chunk repeats as filler."""
    first, count, _, offset = chunks.table[chunks.layers[0]]
    tokens, n_chunks, size = shape
    group = min(-(-min(_ROWS, tokens) // size), n_chunks)  # With few tokens a tall block would only take memory.

    def turn(index: Array, total: Array) -> Array:
        slots = index * group + jnp.arange(group, dtype=jnp.int32)
        return work(slots, chunks.ids[first + jnp.minimum(slots, count - 1)] - offset, slots < count, total)

    return lax.fori_loop(0, lax.div(count + (group - 1), jnp.int32(group)), turn, total)


def map_active(
    update: RowUpdate, pool: Array, chunks: ActiveChunks, layers: list[LayerArrays], coefficients: Array
) -> tuple[Array, list[LayerArrays]]:
    """Apply `update` in place to the active rows of `layers`; gives the pool and the arrays that it wrote.

    `coefficients` is `[n, 2, chunks]`: `n` numbers for each chunk's weights, and `n` for its biases.
    """
    results = []
    for member, arrays in enumerate(layers):
        pool, written = _map_layer(update, pool, chunks.ids, chunks.table[chunks.layers[member]], arrays, coefficients)
        results.append(written)
    return pool, results


@functools.partial(jax.jit, static_argnames="update")
def _map_layer(
    update: RowUpdate, pool: Array, ids: Array, entry: Array, arrays: LayerArrays, coefficients: Array
) -> tuple[Array, LayerArrays]:
    first, count, start, offset = entry
    size, width = pool.shape[1], arrays[0][0].shape[1]
    lines = width + len(arrays) - 1

    def read(slot: Array, pool: Array, written: LayerArrays) -> tuple[Array, LayerArrays]:
        row = (ids[first + slot] - offset) * size
        current = [[*new, *part[update.written :]] for new, part in zip(written, arrays, strict=True)]
        rows = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, row, size), current)
        return lax.dynamic_slice_in_dim(pool, start + slot * lines, lines), rows

    def update_chunk(slot: Array, carry: tuple) -> tuple:
        pool, written, (block, rows) = carry
        chunk = ids[first + slot]
        pieces = [block[:width].T, *block[width:]]
        results = [update.apply(pieces[i], rows[i], list(coefficients[:, i, chunk])) for i in range(len(arrays))]
        if update.writes_pool:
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

    written = [part[: update.written] for part in arrays]
    return lax.fori_loop(0, count, update_chunk, (pool, written, read(jnp.int32(0), pool, written)))[:2]
