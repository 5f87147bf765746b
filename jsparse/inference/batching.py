"""Continuous batching: prompts wait for a slot of the cache, and a text that ends gives its slot to the next.

The host knows every text whole. One that cannot go on in its slot waits again, and is then read like a prompt.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import numpy as np
from flax import nnx

from jsparse.config.model import GPTConfig
from jsparse.inference.decoder import MOST_STEPS, Decoder, Rows, count_bytes, device_of, state_shapes
from jsparse.models.gpt import GPT
from jsparse.models.sampling import Sampler
from jsparse.training.memory import capacity

_SHORTEST_SLOT = 512
_MOST_ROOM = 1024  # For new tokens, at first. Most texts end long before a large `max_new_tokens`.
_MOST_SLOTS, _MOST_SLOTS_ON_A_CPU = 512, 32  # With more, a token gets hardly any cheaper.
_WORKING_SHARE = 0.15  # Of the weights and the cache.
_SMALL_BYTES = 2**28  # Working memory up to this is not worth saving.
_BYTES_PER_LOGIT = 20  # Drawing holds a few float32 arrays as large as the logits.


@dataclasses.dataclass
class _Text:
    prompt: Sequence[int]
    seed: int
    left: int
    """How many more tokens it may draw."""
    tokens: list[int]
    """What the model sees of the prompt and of `written`."""
    written: list[int] = dataclasses.field(default_factory=list)
    position: int = 0
    """How many of `tokens` are in the cache."""
    end: int = 0
    """It must be read anew once it has more `tokens` than this."""


def generate(
    model: GPT,
    prompts: Sequence[Sequence[int]],
    sampler: Sampler,
    seeds: Sequence[int],
    *,
    max_new_tokens: int,
    batch_size: int | None = None,
    stop_ids: Collection[int] = (),
    on_token: Callable[[list[list[int]]], object] | None = None,
) -> list[list[int]]:
    """Generate the ids that follow each of `prompts`, up to and without a stop id. No prompt may be empty.

    As many are continued at once as fit the device, up to `batch_size`. `on_token` hears the ids so far at every step.

    Positions are absolute, so a text that has filled the context cannot slide. It begins anew from the later half of
    its tokens. One that outgrows LongRoPE's short frequencies is read again with the long ones, and those that outgrow
    their slots go on in a larger cache when the others have ended.
    """
    context, is_stop = model.config.block_size, np.isin(np.arange(model.config.vocab_size), list(stop_ids))
    texts = [
        _Text(prompt, seed % 2**32, max_new_tokens, list(prompt[-context:]))
        for prompt, seed in zip(prompts, seeds, strict=True)
    ]
    most = batch_size or (_MOST_SLOTS_ON_A_CPU if device_of(model).platform == "cpu" else _MOST_SLOTS)
    while waiting := [text for text in texts if text.left]:
        longest = max(len(text.tokens) + min(text.left, _MOST_ROOM) for text in waiting)
        size = min(context, max(_SHORTEST_SLOT, _power_of_two(longest)))
        decoder = _decoder_that_fits(model, sampler, is_stop, min(most, _power_of_two(len(waiting))), size)
        try:
            for _ in _continue(decoder, waiting, model.config, size, is_stop, 1 if on_token else MOST_STEPS):
                if on_token is not None:
                    on_token([text.written for text in texts])
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            # Free memory may be in fragments, or another program's by now.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            if decoder.slots == 1:
                raise ValueError(
                    f"the device has no room for a text of {size:,} tokens beside the model; shorten the prompt, "
                    "lower `max_new_tokens` or free some of its memory"
                ) from error
            most = decoder.slots // 2
    return [text.written for text in texts]


def _continue(
    decoder: Decoder, texts: list[_Text], config: GPTConfig, size: int, is_stop: np.ndarray, steps: int
) -> Iterator[None]:
    """Continue `texts` until each has ended or outgrown `size`, and yield after every `steps` steps or fewer."""
    state, waiting = decoder.start(), collections.deque(texts)
    busy: dict[int, _Text] = {}
    short = config.rope_original_positions if config.rope_scaling == "longrope" else None
    while waiting or busy:
        free = [slot for slot in range(decoder.slots) if slot not in busy]
        new = {slot: waiting.popleft() for slot in free[: len(waiting)]}
        for text in new.values():
            text.end = min(size, short) if short and len(text.tokens) <= short else size
            text.position = len(text.tokens) - 1 if decoder.reads_pieces else 0
        if decoder.reads_pieces:
            state = decoder.read(state, {slot: text.tokens for slot, text in new.items()})
        busy |= new
        # Several slots are refilled at once, since reading one short prompt takes as long as reading a few.
        until_idle = max(1, decoder.slots // 8) if waiting else decoder.slots
        state, drawn = decoder.decode(state, _rows(decoder, busy), steps, until_idle)
        for slot, text in list(busy.items()):
            _append(text, drawn[slot], is_stop)
            if text.left and len(text.tokens) <= text.end:
                continue
            del busy[slot]
            if len(text.tokens) > config.block_size:
                del text.tokens[: -max(1, config.block_size // 2)]
            if text.left and len(text.tokens) <= size:
                waiting.appendleft(text)
        yield


def _rows(decoder: Decoder, busy: dict[int, _Text]) -> Rows:
    rows = decoder.idle_rows()
    for slot, text in busy.items():
        length = len(text.tokens)
        rows.token[slot], rows.position[slot], rows.total[slot] = text.tokens[text.position], text.position, length
        rows.left[slot] = 1 if text.position < length - 1 else min(text.left, text.end - text.position)
        rows.seed[slot], rows.drawn[slot] = text.seed, len(text.written)
        if rows.seen is not None:
            rows.seen[slot, [*text.prompt, *text.written]] = True
    return rows


def _append(text: _Text, drawn: list[int], is_stop: np.ndarray) -> None:
    """Take what a slot has drawn, unless it is still reading its prompt."""
    text.position += len(drawn)
    if text.position < len(text.tokens):
        return
    has_stopped = is_stop[drawn[-1]]
    new = drawn[:-1] if has_stopped else drawn
    text.tokens += new
    text.written += new
    text.left = 0 if has_stopped else text.left - len(new)


def _decoder_that_fits(model: GPT, sampler: Sampler, is_stop: np.ndarray, slots: int, size: int) -> Decoder:
    """Halve `slots` until they fit the free memory, first by an estimate and then by the compiler's count."""
    weights, slot_bytes = count_bytes(nnx.state(model)), count_bytes(state_shapes(model, 1, size))
    free = _free_bytes(model, weights)

    def may_fit(slots: int) -> bool:
        working = max(_WORKING_SHARE * (weights + slots * slot_bytes), _SMALL_BYTES)
        logits = slots * model.config.vocab_size * _BYTES_PER_LOGIT
        return logits <= working and slots * slot_bytes + logits <= free

    while True:
        if slots == 1 or may_fit(slots):
            decoder = Decoder(model, sampler, is_stop, slots, size)
            if slots == 1 or decoder.needed_bytes() <= free:
                return decoder
        slots //= 2


def _free_bytes(model: GPT, weights: int) -> float:
    """Leave a tenth of an accelerator's free memory for fragments, and half of the host's for other programs."""
    device = device_of(model)
    limit = capacity([device]) or float("inf")
    if device.platform == "cpu":
        return (limit - weights) / 2
    return 0.9 * (limit - (device.memory_stats() or {}).get("bytes_in_use", weights))


def _power_of_two(least: int) -> int:
    """Round up, so that few shapes are compiled."""
    return 1 << (least - 1).bit_length()
