"""Block-sparse matmuls on the tensor cores; `kernels/xla/block.py` describes the arguments.

For y and dX, a program owns one row of blocks and one tile of tokens. Neighbouring programs take the same tokens, which
they find in L2, and the longest rows start first. For dW, a program owns one block. If the blocks are few, the tokens
are split among several programs, and their shares are added in a fixed order.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.block_operands import Blocks
from jsparse.kernels.choice import block_tiles
from jsparse.kernels.triton.primitives import Ref, both, dot, fit, inside, launch, load, span

_FEWEST_STEPS = 4  # Of a share of the tokens. A shorter one costs more to store and add than it saves.


def matmul(pattern: Blocks, values: Array, x: Array, *, transpose: bool = False) -> Array:
    tiles = block_tiles("triton", "dx" if transpose else "forward", pattern.block_size, x.dtype)
    return matmul_with_tiles(pattern, values, x, transpose=transpose, **tiles)


def sampled(pattern: Blocks, dy: Array, x: Array) -> Array:
    return sampled_with_tiles(pattern, dy, x, **block_tiles("triton", "dw", pattern.block_size, x.dtype))


@functools.partial(jax.jit, static_argnames=["transpose", "tokens", "depth", "warps", "stages"])
def matmul_with_tiles(
    pattern: Blocks, values: Array, x: Array, *, transpose: bool, tokens: int, depth: int, warps: int, stages: int
) -> Array:
    """Compute y or dX, `depth` of a block's inputs a step.

    Triton spends half of the `stages` on loading the indices.
    """
    rows, size, n_tokens = pattern.by_column if transpose else pattern.by_row, pattern.block_size, len(x)
    tokens, depth = fit(tokens, n_tokens), min(depth, size)
    count, steps = rows.count, size // depth

    def kernel(x: Ref, values: Ref, spans: Ref, columns: Ref, *rest: Ref) -> None:
        *permutation, y = rest
        row, first, length = (spans[field, lax.rem(pl.program_id(0), jnp.int32(count))] for field in range(3))
        token = span(lax.div(pl.program_id(0), jnp.int32(count)), tokens)
        real = inside(token, n_tokens)

        def add(step: Array, total: Array) -> Array:
            entry, part = first + lax.div(step, jnp.int32(steps)), lax.rem(step, jnp.int32(steps))
            left = load(x, token, span(columns[entry] * steps + part, depth), real, None)
            if transpose:
                right = load(values, span(permutation[0][entry] * steps + part, depth), span(0, size), None, None)
            else:
                right = load(values, span(entry, size), span(part, depth), None, None).T
            return total + dot(left, right, over=1)

        total = lax.fori_loop(0, length * steps, add, jnp.zeros((tokens, size), jnp.float32))
        place = y.at[token[:, None], span(row, size)[None, :]]
        plt.store(place, total.astype(y.dtype), mask=both(real, None, total.shape))

    inputs = [x, values.reshape(-1, size), *jax.tree.leaves(rows)]
    y, grid = jax.ShapeDtypeStruct((n_tokens, count * size), x.dtype), (count * pl.cdiv(n_tokens, tokens),)
    name = "block_dx" if transpose else "block_forward"
    return launch(kernel, inputs, [y], grid=grid, name=name, warps=warps, stages=stages)[0]


@functools.partial(jax.jit, static_argnames=["tokens", "programs", "warps", "stages"])
def sampled_with_tiles(
    pattern: Blocks, dy: Array, x: Array, *, tokens: int, programs: int, warps: int, stages: int
) -> Array:
    """Compute dW. The tokens are split as long as that gives no more than `programs` programs."""
    size, n_tokens, tokens = pattern.block_size, len(x), fit(tokens, len(x))
    steps = pl.cdiv(n_tokens, tokens)
    splits = max(min(programs // pattern.n_blocks, steps // _FEWEST_STEPS), 1)

    def kernel(dy: Ref, x: Ref, rows: Ref, columns: Ref, dw: Ref) -> None:
        block, split = pl.program_id(0), pl.program_id(1)
        outputs, inputs = span(rows[block], size), span(columns[block], size)

        def add(step: Array, total: Array) -> Array:
            token = span(step, tokens)
            real = inside(token, n_tokens)
            return total + dot(load(dy, token, outputs, real, None), load(x, token, inputs, real, None), over=0)

        first, last = (lax.div(end * steps, jnp.int32(splits)) for end in (split, split + 1))
        dw[split, block] = lax.fori_loop(first, last, add, jnp.zeros((size, size), jnp.float32))

    shares = jax.ShapeDtypeStruct((splits, pattern.n_blocks, size, size), jnp.float32)
    inputs, grid = [dy, x, pattern.rows, pattern.columns], (pattern.n_blocks, splits)
    return launch(kernel, inputs, [shares], grid=grid, name="block_dw", warps=warps, stages=stages)[0].sum(0)
