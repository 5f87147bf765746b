"""Writing text with a model, one token at a time, through its key/value cache.

The model has one position for a whole batch. Here it is mapped over batches of one, so each row has its own.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jsparse.kernels import dispatch
from jsparse.models.gpt import GPT, Cache
from jsparse.ops.precision import in_full_precision

_TINY = 1e-30  # Not zero in float32.
_PIECE = 512  # The shortest cache, and the most tokens at once: attention holds a score for each pair of the two.
_SHORTEST_PIECE = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """The repetition penalty and the temperature come first, and then top-k, top-p and min-p, each among what is left.

    That is the order of Transformers. Temperature 0 takes the likeliest token.
    """

    temperature: float = 1.0
    top_k: int | None = dataclasses.field(default=None, metadata={"static": True})
    top_p: float = 1.0
    allowed: Array | None = None
    """bool `[vocab_size]`: the ids that may be drawn. By default all."""
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    def penalised(self, logits: Array, seen: Array) -> Array:
        """Lower the `logits` `[vocab_size]` of the ids that are `seen`."""
        lowered = jnp.where(logits > 0, logits / self.repetition_penalty, logits * self.repetition_penalty)
        return jnp.where(seen, lowered, logits)

    def __call__(self, logits: Array, key: Array) -> Array:
        """Draw one id from `logits` `[vocab_size]`."""

        def draw(logits: Array) -> Array:
            top, ids = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
            top = (top - top[0]) / jnp.maximum(self.temperature, _TINY)
            shares = jax.nn.softmax(top)
            kept = (self.top_p >= 1) | (jnp.cumsum(shares) - shares < jnp.maximum(self.top_p, _TINY))
            kept &= shares >= self.min_p * shares[0]
            return ids[jax.random.categorical(key, jnp.where(kept, top, -jnp.inf))]

        logits = logits if self.allowed is None else jnp.where(self.allowed, logits, -jnp.inf)
        likeliest = jnp.argmax(logits).astype(jnp.int32)
        return jax.lax.cond(self.temperature == 0, lambda _: likeliest, draw, logits.astype(jnp.float32))


def generate(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    sampler: Sampler,
    seeds: Sequence[int],
    *,
    max_new_tokens: int,
    stop_ids: Collection[int] = (),
    on_token: Callable[[list[list[int]]], object] | None = None,
) -> list[list[int]]:
    """Generate the ids that follow each of `prompts`, up to and without a stop id. An empty prompt only pads.

    `on_token` hears the ids so far after every step.

    The cache grows with the text, since a context may be far longer. Positions are absolute, so a cache as long as the
    context cannot slide. A row that has filled it begins anew from the later half of its tokens. One that outgrows
    LongRoPE's short frequencies is read again with the long ones.
    """
    graph, params = nnx.split(model)
    long_rope = model.config.rope_scaling == "longrope"
    decoder, context = _decoder(graph, dispatch.target()[0]), model.config.block_size
    texts = [list(prompt[-context:]) for prompt in prompts]
    written: list[list[int]] = [[] for _ in prompts]
    row_seeds = np.array([seed % 2**32 for seed in seeds], np.uint32)
    penalises = isinstance(sampler, Sampler) and sampler.repetition_penalty != 1
    seen = _seen(prompts, model.config.vocab_size) if penalises else None

    def room() -> int:
        return min(context, max(_PIECE, 1 << max(map(len, texts)).bit_length()))

    def inputs() -> tuple[np.ndarray, np.ndarray, np.ndarray, Array | None, Sampler]:
        last = np.array([text[-1:] or [0] for text in texts], np.int32)
        return last, np.array([max(len(text) - 1, 0) for text in texts], np.int32), row_seeds, seen, sampler

    size = room()
    with ThreadPoolExecutor(1) as thread:  # The two programs compile side by side.
        thread.submit(decoder.draw.lower(params, decoder.empty(params, len(texts), size), *inputs(), 0).compile)
        cache = decoder.filled(params, texts, size)
    for count in range(max_new_tokens):
        if size < min(context, max(map(len, texts))):
            size = room()
            cache = _grown(cache, size)
        for row, text in enumerate(texts):
            turns_long = count and long_rope and len(text) - 1 == model.config.rope_original_positions
            is_full = len(text) > context
            if is_full:
                del text[: -max(1, context // 2)]
            if is_full or turns_long:
                cache = _with_row(cache, decoder.filled(params, [text], size), row)
        tokens, cache, seen = decoder.draw(params, cache, *inputs(), count)
        for text, ids, token in zip(texts, written, tokens.tolist(), strict=True):
            if text and token not in stop_ids:
                text.append(token)
                ids.append(token)
            else:
                text.clear()
        if not any(texts):
            break
        if on_token is not None:
            on_token(written)
    return written


def _seen(prompts: Sequence[Sequence[int]], vocab_size: int) -> Array:
    """Mark the ids that each prompt holds, `[rows, vocab_size]`."""
    seen = np.zeros((len(prompts), vocab_size), bool)
    for row, prompt in zip(seen, prompts, strict=True):
        row[list(prompt)] = True
    return jnp.asarray(seen)


class _Decoder:
    """The compiled functions of one architecture. It holds no array. A cache's leaves are `[rows, 1, ...]`."""

    def __init__(self, graph: nnx.GraphDef, platform: str) -> None:
        def extend(
            params: nnx.State, cache: Cache, tokens: Array, position: Array, total: Array | None = None
        ) -> tuple[Array, Cache]:
            model = nnx.merge(graph, params, copy=True)
            model.trace_once = True
            run = in_full_precision(model.extend) if model.dtype == jnp.float32 else model.extend
            return run(tokens[None], cache._replace(length=position), total=total)

        def empty(params: nnx.State, rows: int, size: int) -> Cache:
            whole = nnx.merge(graph, params).empty_cache(1)  # Its keys and values only give shapes.
            attention = jax.tree.map(lambda a: jnp.zeros((1, size, *a.shape[2:]), a.dtype), whole.attention)
            return jax.tree.map(lambda a: jnp.broadcast_to(a, (rows, *a.shape)), whole._replace(attention=attention))

        def read(params: nnx.State, cache: Cache, tokens: Array, total: Array, start: Array) -> Cache:
            _, new = extend(params, cache, tokens, start, total)
            remembered = start < total - 1
            return new._replace(extras=jax.tree.map(functools.partial(jnp.where, remembered), new.extras, cache.extras))

        def draw(
            params: nnx.State,
            cache: Cache,
            token: Array,
            position: Array,
            seed: Array,
            seen: Array | None,
            sampler: Sampler,
            count: Array,
        ) -> tuple[Array, Cache, Array | None]:
            logits, cache = extend(params, cache, token, position)
            logits = logits[0] if seen is None else sampler.penalised(logits[0], seen)
            drawn = sampler(logits, jax.random.fold_in(jax.random.key(seed), count))
            return drawn, cache, None if seen is None else seen.at[drawn].set(True)

        self.empty = jax.jit(empty, static_argnums=(1, 2))
        jit = functools.partial(
            jax.jit, donate_argnums=1, compiler_options=dispatch.compiler_options(platform, tuned=False)
        )
        self._read = jit(jax.vmap(read, (None, 0, 0, 0, None)))
        self.draw = jit(jax.vmap(draw, (None, 0, 0, 0, 0, 0, None, None)))

    def filled(self, params: nnx.State, texts: Sequence[Sequence[int]], size: int) -> Cache:
        """Make a cache of `size` tokens that is ready for the last token of each text.

        Pieces are padded to a few widths. No token attends to a later one, and `draw` overwrites the padding's keys and
        values. An optional block's memory cannot be overwritten, so such a model reads one token at a time.
        """
        cache, lengths = self.empty(params, len(texts), size), np.array([len(text) for text in texts])
        tokens, longest = np.zeros((len(texts), size), np.int32), int(lengths.max())
        for row, text in zip(tokens, texts, strict=True):
            row[: len(text)] = text
        width = max(_SHORTEST_PIECE, min(_PIECE // len(texts), 1 << (longest - 1).bit_length()))
        width = 1 if jax.tree.leaves(cache.extras) else width
        for start in range(0, longest, width):
            cache = self._read(params, cache, tokens[:, start : start + width], lengths, np.int32(start))
        return cache


_decoder = functools.lru_cache(8)(_Decoder)


@functools.partial(jax.jit, static_argnums=1)
def _grown(cache: Cache, size: int) -> Cache:
    def grown(array: Array) -> Array:
        return jnp.pad(array, [(0, 0), (0, 0), (0, size - array.shape[2]), (0, 0), (0, 0)])

    return cache._replace(attention=jax.tree.map(grown, cache.attention))


@functools.partial(jax.jit, donate_argnums=0)
def _with_row(cache: Cache, one: Cache, row: int) -> Cache:
    return jax.tree.map(lambda rows, new: rows.at[row].set(new[0]), cache, one)
