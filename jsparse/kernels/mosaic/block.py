"""Block-sparse products for Hopper cards; `kernels/xla/block.py` describes the arguments.

TMA and wgmma take 16-bit operands, and tokens in multiples of `ATOM`. Anything else is first copied into that form,
which is right but slow, so the dispatch comes here with it only when the caller named this back end.
"""

import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels import dispatch
from jsparse.kernels.block_operands import Blocks
from jsparse.kernels.choice import block_tiles
from jsparse.kernels.mosaic.block_dw import sampled_with_tiles
from jsparse.kernels.mosaic.block_matmul import product_with_tiles
from jsparse.kernels.mosaic.launch import one_by_one
from jsparse.kernels.mosaic.operands import LEFT_TERMS, RIGHT_TERMS, bfloat16_terms, pad_to_blocks


def product(pattern: Blocks, values: Array, x: Array, *, transpose: bool = False) -> Array:
    tiles = dispatch.one_a_core(block_tiles("mosaic", "dx" if transpose else "forward", pattern.block_size, x.dtype))
    multiply, padded = one_by_one(product_with_tiles, transpose=transpose, dtype=x.dtype, **tiles), pad_to_blocks(x, 0)
    if x.dtype != jnp.float32:
        return multiply(pattern, values, padded)[: len(x)]
    terms = bfloat16_terms(values[None], RIGHT_TERMS, axis=0), bfloat16_terms(padded[None], LEFT_TERMS, axis=0)
    return lax.map(lambda pair: multiply(pattern, *pair), terms).sum(0)[: len(x)]


def sampled(pattern: Blocks, dy: Array, x: Array) -> Array:
    tiles = dispatch.one_a_core(block_tiles("mosaic", "dw", pattern.block_size, x.dtype))
    dy, x = (
        pad_to_blocks(bfloat16_terms(dy, LEFT_TERMS, axis=0), 0, 1),
        pad_to_blocks(bfloat16_terms(x, RIGHT_TERMS, axis=0), 0),
    )
    return one_by_one(sampled_with_tiles, **tiles)(pattern, dy, x)
