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
_PIECE = 512  # The shortest cache, and the most tokens at once: attention holds a score for each pair of the two.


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

    The cache grows with the text, since a context may be far longer. Positions are absolute, so a cache as long as the
    context cannot slide. It is filled anew from the later half of its tokens.
    """
    graph, params = nnx.split(model)
    context, key = model.config.block_size, jax.random.key(seed % 2**32)

    @functools.partial(jax.jit, donate_argnums=2)
    def draw(params: nnx.State, tokens: Array, cache: Cache, count: int) -> tuple[Array, Cache]:
        logits, cache = nnx.merge(graph, params).extend(tokens, cache)
        return sampler(logits[0], jax.random.fold_in(key, count)), cache

    @functools.partial(jax.jit, static_argnums=1)
    def empty(params: nnx.State, size: int) -> Cache:
        whole = nnx.merge(graph, params).empty_cache(1)  # Only its shapes are used, so it is never allocated.
        return whole._replace(
            attention=jax.tree.map(lambda a: jnp.zeros((1, size, *a.shape[2:]), a.dtype), whole.attention)
        )

    def room_for(tokens: int) -> int:
        return min(context, max(_PIECE, 1 << tokens.bit_length()))

    window, count = list(prompt[-context:]), 0
    while True:
        size = room_for(len(window))
        cache, new = empty(params, size), window
        while len(window) <= context:
            if len(window) > size:
                cache = _grown(cache, size := room_for(len(window)))
            for start in range(0, len(new), _PIECE):
                token, cache = draw(params, np.array([new[start : start + _PIECE]], np.int32), cache, count)
            new, count = [int(token)], count + 1
            window = window + new
            yield new[0]
        window = window[-max(1, context // 2) :]


@functools.partial(jax.jit, static_argnums=1)
def _grown(cache: Cache, size: int) -> Cache:
    def grown(array: Array) -> Array:
        return jnp.pad(array, [(0, 0), (0, size - array.shape[1]), (0, 0), (0, 0)])

    return cache._replace(attention=jax.tree.map(grown, cache.attention))
