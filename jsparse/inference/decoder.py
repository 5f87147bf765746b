"""The two compiled programs of generation: one reads prompts into the cache, and the other decodes in a loop."""

import collections
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jsparse.kernels import dispatch
from jsparse.models.gpt import GPT, Cache
from jsparse.models.past import Stored, empty_past, in_slots, out_of_slots
from jsparse.models.sampling import Sampler
from jsparse.ops.precision import in_full_precision

BLOCK = 64  # Tokens in a block of the cache, and in a piece of a prompt.
MOST_STEPS = 64  # In one call, which Ctrl-C cannot interrupt.
_MOST_PIECES = 16  # In one call. So many tokens keep an accelerator's matmuls busy.

State = tuple[list[Stored], dict[str, Any]]
"""What each layer, and then what the optional blocks remember of each slot."""


class Pieces(NamedTuple):
    """Pieces of prompts. All are int32 `[pieces]` but `tokens`, which is `[pieces, width]`."""

    tokens: Any
    slot: Any
    start: Any
    total: Any
    """The length of the piece's whole text, on which LongRoPE depends."""


class Rows(NamedTuple):
    """Where the text in each slot stands. All are `[slots]` but `seen`."""

    token: Any
    """The next token to read."""
    position: Any
    total: Any
    left: Any
    """How many more tokens to draw. A slot with none is idle."""
    seed: Any
    drawn: Any
    """How many tokens the text has drawn so far. With the seed, this gives its random numbers."""
    seen: Any
    """bool `[slots, vocab_size]` for a repetition penalty, and else `None`."""


class Decoder:
    """A model's programs for a cache of `slots` texts of up to `size` tokens. `start` makes that cache."""

    def __init__(self, model: GPT, sampler: Sampler, is_stop: np.ndarray, slots: int, size: int) -> None:
        graph, params = nnx.split(model)
        self._weights, structure = jax.tree.flatten(params)
        self._device, self.slots = device_of(model), slots
        self._rule = jax.device_put((sampler, is_stop), self._device)
        self._penalised_ids = len(is_stop) if sampler.repetition_penalty != 1 else 0
        self._is_recurrent = bool(model.config.linear_attention_layers)
        pieces = min(_MOST_PIECES, max(1, slots // 8, size // 512))
        rows = min(pieces, max(1, slots // 8)) if self._is_recurrent else pieces
        self._piece_shape = rows, min(pieces // rows * BLOCK, model.config.block_size)
        self._shapes = state_shapes(model, slots, size)
        self.reads_pieces = not jax.tree.leaves(self._shapes[1])
        """An optional block's memory cannot skip padding, so such a model must read its prompts through `decode`."""

        read, decode = _programs(graph, structure, self._device.platform)
        lowered = [decode.lower(self._weights, self._shapes, self.idle_rows(), *self._rule, 0, 0)]
        if self.reads_pieces:
            lowered.append(read.lower(self._weights, self._shapes, self._idle_pieces()))
        with ThreadPoolExecutor() as threads:
            self._compiled = list(threads.map(lambda program: program.compile(), lowered))

    def needed_bytes(self) -> int:
        """Count what the programs need beside the weights."""
        analyses = filter(None, (program.memory_analysis() for program in self._compiled))
        working = (a.temp_size_in_bytes + a.output_size_in_bytes - a.alias_size_in_bytes for a in analyses)
        return count_bytes((self._shapes, self.idle_rows())) + max(working, default=0)

    def start(self) -> State:
        return jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype, device=self._device), self._shapes)

    def idle_rows(self) -> Rows:
        token, position, total, left, drawn = np.zeros((5, self.slots), np.int32)
        seen = np.zeros((self.slots, self._penalised_ids), bool) if self._penalised_ids else None
        return Rows(token, position, total, left, np.zeros(self.slots, np.uint32), drawn, seen)

    def read(self, state: State, texts: dict[int, list[int]]) -> State:
        """Put all but the last token of each text into its slot. Decoding overwrites what pads the last piece."""
        count, width = self._piece_shape
        waiting = {slot: collections.deque(range(0, len(text) - 1, width)) for slot, text in texts.items()}
        # In a recurrent layer a piece needs the state that the one before it leaves, so they cannot share a call.
        most = 1 if self._is_recurrent else count
        while call := [(slot, start) for slot in waiting for start in itertools.islice(waiting[slot], most)][:count]:
            pieces = self._idle_pieces()
            for i, (slot, start) in enumerate(call):
                waiting[slot].popleft()
                tokens = texts[slot][start : start + width]
                pieces.tokens[i, : len(tokens)] = tokens
                pieces.slot[i], pieces.start[i], pieces.total[i] = slot, start, len(texts[slot])
            # Waiting keeps a queue of calls from holding their working memory all at once.
            state = jax.block_until_ready(self._compiled[1](self._weights, state, pieces))
        return state

    def decode(self, state: State, rows: Rows, steps: int, until_idle: int) -> tuple[State, list[list[int]]]:
        """Return the ids that each slot draws in `steps` steps, or until so many slots are idle. A stop id is last."""
        state, tokens = self._compiled[0](self._weights, state, rows, *self._rule, steps, until_idle)
        return state, [row[row >= 0].tolist() for row in np.asarray(tokens)]

    def _idle_pieces(self) -> Pieces:
        start, total = np.zeros((2, self._piece_shape[0]), np.int32)
        return Pieces(np.zeros(self._piece_shape, np.int32), np.full_like(start, self.slots), start, total)


def device_of(model: GPT) -> Any:
    return model.tok_emb.weight[...].device


def count_bytes(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def state_shapes(model: GPT, slots: int, size: int) -> State:
    config, shape = model.config, (slots, -(-size // BLOCK), BLOCK)
    return jax.eval_shape(
        lambda: ([empty_past(config, kind, shape, model.dtype) for kind in config.kinds], model.empty_extras(slots))
    )


@functools.lru_cache(8)
def _programs(graph: nnx.GraphDef, structure: Any, platform: str) -> tuple[Any, Any]:
    """Return `_read` and `_decode` under `jit`, taking a list of weights for the model. They hold no array."""

    def jitted(function: Any) -> Any:
        @functools.wraps(function)
        def with_weights(weights: list[Array], *arguments: Any) -> Any:
            model = nnx.merge(graph, jax.tree.unflatten(structure, weights), copy=True)
            return (in_full_precision(function) if model.dtype == jnp.float32 else function)(model, *arguments)

        options = dispatch.compiler_options(platform, tuned=False)
        return jax.jit(with_weights, donate_argnums=1, compiler_options=options)

    return jitted(_read), jitted(_decode)


def _extend(model: GPT, state: State, pieces: Pieces, real: Array | None = None) -> tuple[Array, State]:
    """`real` counts the tokens of each piece that a recurrent layer is to remember. By default it is all."""
    graph, params = nnx.split(model)
    model = nnx.merge(graph, params, copy=True)  # `trace_once` needs a model that is merged inside the loop.
    model.trace_once = True
    layers, extras = state
    cache = Cache(pieces.start, [in_slots(layer, pieces.slot, real) for layer in layers], extras)
    logits, cache = model.extend(pieces.tokens, cache, total=pieces.total[:, None])
    return logits, ([out_of_slots(layer) for layer in cache.attention], cache.extras)


def _read(model: GPT, state: State, pieces: Pieces) -> State:
    """A layer writes the keys of all pieces before it attends, so one call may hold several pieces of a text."""
    return _extend(model, state, pieces, jnp.minimum(pieces.total - 1 - pieces.start, pieces.tokens.shape[1]))[1]


def _decode(
    model: GPT, state: State, rows: Rows, sampler: Sampler, is_stop: Array, steps: Array, until_idle: Array
) -> tuple[State, Array]:
    slots = len(rows.token)

    def goes_on(carry: tuple[Array, State, Rows, Array]) -> Array:
        step, _, rows, _ = carry
        return (step < steps) & ((rows.left == 0).sum() < until_idle)

    def take_step(carry: tuple[Array, State, Rows, Array]) -> tuple[Array, State, Rows, Array]:
        step, (layers, extras), rows, tokens = carry
        is_busy = rows.left > 0
        extras = _select_rows(rows.position == 0, model.empty_extras(slots), extras)
        slot = jnp.where(is_busy, jnp.arange(slots), slots)
        pieces = Pieces(rows.token[:, None], slot, rows.position, rows.total)
        logits, (layers, new_extras) = _extend(model, (layers, extras), pieces)
        state = layers, _select_rows(is_busy, new_extras, extras)
        logits = logits if rows.seen is None else sampler.penalised(logits, rows.seen)
        keys = jax.vmap(jax.random.fold_in)(jax.vmap(jax.random.key)(rows.seed), rows.drawn)
        token = jax.vmap(sampler)(logits, keys)
        rows = rows._replace(
            token=token,
            position=rows.position + is_busy,
            left=jnp.where(is_busy & ~is_stop[token], rows.left - 1, 0),
            drawn=rows.drawn + 1,
            seen=None if rows.seen is None else rows.seen.at[jnp.arange(slots), token].set(True),
        )
        return step + 1, state, rows, tokens.at[:, step].set(jnp.where(is_busy, token, -1))

    none_drawn = jnp.full((slots, MOST_STEPS), -1, jnp.int32)
    _, state, _, tokens = lax.while_loop(goes_on, take_step, (jnp.int32(0), state, rows, none_drawn))
    return state, tokens


def _select_rows(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), condition), chosen, other)
