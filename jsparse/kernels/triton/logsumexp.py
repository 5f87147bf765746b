"""The normaliser of a softmax in one pass over the logits, where XLA takes two."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

from jsparse.kernels.triton.launch import launch
from jsparse.layouts.chunks import sum_dtype

_BLOCK = 4096


def logsumexp(logits: Array) -> Array:
    """A program owns one token. It walks the vocabulary in blocks, and rescales its sum when the maximum rises."""
    n_tokens, vocabulary = logits.shape
    block, dtype = min(_BLOCK, pl.next_power_of_2(vocabulary)), sum_dtype(logits)

    def kernel(logits: Any, out: Any) -> None:
        token = pl.program_id(0)

        def add_block(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            peak, total = carry
            column = index * block + jnp.arange(block, dtype=jnp.int32)
            z = plt.load(logits.at[token, column], mask=column < vocabulary, other=-jnp.inf).astype(dtype)
            new_peak = jnp.maximum(peak, z.max())
            return new_peak, total * jnp.exp(peak - new_peak) + jnp.exp(z - new_peak).sum()

        start = jnp.array(jnp.finfo(dtype).min, dtype), jnp.array(0, dtype)
        peak, total = lax.fori_loop(jnp.int32(0), jnp.int32(pl.cdiv(vocabulary, block)), add_block, start)
        out[token] = peak + jnp.log(total)

    return launch(kernel, [logits], [jax.ShapeDtypeStruct((n_tokens,), dtype)], grid=(n_tokens,), name="logsumexp")[0]
