"""Writing text with a model, one token at a time, through its key/value cache."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.models.gpt import GPT, Cache

_TINY = 1e-30  # Not zero in float32.


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Temperature first, then top-k, then top-p among what is left. Temperature 0 takes the likeliest token."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __call__(self, logits: Array, key: Array) -> Array:
        """`[vocab_size]` -> one id."""
        if self.temperature == 0:
            return jnp.argmax(logits)
        top, ids = jax.lax.top_k(logits.astype(jnp.float32), min(self.top_k or len(logits), len(logits)))
        top = (top - top[0]) / max(self.temperature, _TINY)
        if self.top_p < 1:
            shares = jax.nn.softmax(top)
            top = jnp.where(jnp.cumsum(shares) - shares < max(self.top_p, _TINY), top, -jnp.inf)
        return ids[jax.random.categorical(key, top)]


def generate(model: GPT, prompt: Sequence[int], sampler: Sampler, seed: int) -> Iterator[int]:
    """The ids that follow `prompt`, without end. The model gives no logits for the rows that pad its vocabulary.

    Positions are absolute, so a full cache cannot slide. It is filled anew from the later half of its tokens.
    """
    graph, params = nnx.split(model)
    context, key = model.config.block_size, jax.random.key(seed % 2**32)

    @functools.partial(jax.jit, donate_argnums=2)
    def draw(params: nnx.State, tokens: Array, cache: Cache, count: int) -> tuple[Array, Cache]:
        logits, cache = nnx.merge(graph, params).extend(tokens, cache)
        return sampler(logits[0], jax.random.fold_in(key, count)), cache

    empty = jax.jit(lambda params: nnx.merge(graph, params).empty_cache(1))
    window, count = list(prompt[-context:]), 0
    while True:
        cache, new = empty(params), window
        while len(window) <= context:
            token, cache = draw(params, np.array([new], np.int32), cache, count)
            new, count = [int(token)], count + 1
            window = window + new
            yield new[0]
        window = window[-max(1, context // 2) :]
