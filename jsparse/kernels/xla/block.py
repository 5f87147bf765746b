"""Block-sparse matmuls in plain XLA, for every device.

A thin matrix is taken a batch of blocks at a time: gather their inputs, multiply, and add to their outputs. That moves
far more memory than a dense matmul, so above a density from the table the zeros are filled in instead. Dense operands
are token-major, and the values have their type. Sums are float32, and a result is rounded once, at the end.
"""

import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels.block_operands import Blocks
from jsparse.kernels.csr_operands import can_densify
from jsparse.kernels.dispatch import tiles
from jsparse.kernels.xla.csr import batches


def matmul(pattern: Blocks, values: Array, x: Array, *, transpose: bool = False) -> Array:
    """Compute `x @ W.T` for `values` [blocks, size, size] and `x` [tokens, columns], or with `transpose` `x @ W`."""
    return matmul_with_tiles(pattern, values, x, transpose=transpose, fill_in=_fills_in(pattern))


def sampled(pattern: Blocks, dy: Array, x: Array) -> Array:
    """Compute `dy.T @ x` as float32 [blocks, size, size], for `dy` [tokens, rows] and `x` [tokens, columns]."""
    return sampled_with_tiles(pattern, dy, x, fill_in=_fills_in(pattern))


def matmul_with_tiles(pattern: Blocks, values: Array, x: Array, *, transpose: bool, fill_in: bool) -> Array:
    if fill_in:
        matrix = densify(pattern, values)
        return x @ (matrix if transpose else matrix.T)
    targets, sources = (pattern.columns, pattern.rows) if transpose else (pattern.rows, pattern.columns)
    strips, contraction = _strips(pattern, x), "nto,noi->nti" if transpose else "nti,noi->nto"

    def add_batch(total: Array, batch: list[Array]) -> tuple[Array, None]:
        target, source, block = batch
        terms = jnp.einsum(contraction, _take(strips, source), _take(values, block), preferred_element_type=jnp.float32)
        return total.at[target].add(terms, mode="drop"), None

    zeros = jnp.zeros_like(x, jnp.float32, (pattern.grid[transpose], *strips.shape[1:]))
    total, _ = lax.scan(add_batch, zeros, batches(strips[0].size, targets, sources, jnp.arange(pattern.n_blocks)))
    return total.astype(x.dtype).swapaxes(0, 1).reshape(len(x), -1)


def sampled_with_tiles(pattern: Blocks, dy: Array, x: Array, *, fill_in: bool) -> Array:
    if fill_in:
        return sample(pattern, jnp.einsum("to,ti->oi", dy, x, preferred_element_type=jnp.float32))
    dy, x = _strips(pattern, dy), _strips(pattern, x)

    def multiply(at: list[Array]) -> Array:
        return jnp.einsum("nto,nti->noi", _take(dy, at[0]), _take(x, at[1]), preferred_element_type=jnp.float32)

    blocks = lax.map(multiply, batches(x[0].size, pattern.rows, pattern.columns))
    return lax.collapse(blocks, 0, 2)[: pattern.n_blocks]


def densify(pattern: Blocks, values: Array) -> Array:
    """Return the matrix `[rows, columns]` with `values` [blocks, size, size] at its blocks."""
    cells = jnp.zeros_like(values, shape=(*pattern.grid, *values.shape[1:])).at[pattern.rows, pattern.columns]
    filled = cells.set(values, indices_are_sorted=True, unique_indices=True)
    return filled.swapaxes(1, 2).reshape(pattern.shape)


def sample(pattern: Blocks, matrix: Array) -> Array:
    """Return the blocks `[blocks, size, size]` of a dense `matrix` [rows, columns]."""
    (height, width), size = pattern.grid, pattern.block_size
    return matrix.reshape(height, size, width, size)[pattern.rows, :, pattern.columns]


def _fills_in(pattern: Blocks) -> bool:
    return can_densify(pattern.shape) and pattern.density > tiles("block")["xla_crossover"][str(pattern.block_size)]


def _strips(pattern: Blocks, x: Array) -> Array:
    """Cut `[tokens, features]` into `[features / size, tokens, size]`."""
    return x.reshape(len(x), -1, pattern.block_size).swapaxes(0, 1)


def _take(array: Array, index: Array) -> Array:
    return jnp.asarray(array).at[index].get(mode="clip")
