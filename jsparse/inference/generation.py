"""From prompts and chats to ids, and from the ids that a model writes to text."""

import dataclasses
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jsparse.checks import check_range
from jsparse.data.records.values import check_whole
from jsparse.data.tokenizers.loading import Tokenizer

if TYPE_CHECKING:
    from jsparse.models.gpt import GPT

_SEED_STRIDE = 0x9E3779B9  # Odd and large, so that the lists of neighbouring seeds share no random numbers.
_SAMPLER_SETTINGS = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"


@dataclasses.dataclass(frozen=True)
class Generation:
    """The settings of `LanguageModel.generate`, with the defaults for a model that brings none."""

    max_new_tokens: int = 200
    temperature: float = 0.8
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    batch_size: int | None = None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, whole = getattr(self, field.name), field.type is not float
            if value is None and field.default is None:
                continue
            kind: Any = numbers.Integral if whole else numbers.Real
            if not isinstance(value, kind):
                raise ValueError(f"`{field.name}` is {value!r}; give a {'whole number' if whole else 'number'}")
            # Another type of number would be compiled for again.
            object.__setattr__(self, field.name, int(value) if whole else float(value))
        check_range(self, "max_new_tokens batch_size", 1, 2**31)
        check_range(self, "top_k", 0, 2**31)
        check_range(self, "temperature", 0)
        check_range(self, "top_p", 0, 1, ends="(]")
        check_range(self, "min_p", 0, 1, ends="[]")
        check_range(self, "repetition_penalty", 0, ends="()")


def generation_for(published: Mapping[str, Any], given: Mapping[str, Any]) -> Generation:
    """Return the `given` settings, over those that are `published` in the model's `generation_config.json`."""
    known = [field.name for field in dataclasses.fields(Generation)]
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"`{unknown[0]}` is not a setting of generation; use {', '.join(known)}")
    own = {name: published[name] for name in _SAMPLER_SETTINGS if published.get(name) is not None}
    if own.get("top_k") == -1:  # So vLLM turns it off.
        del own["top_k"]
    if published.get("do_sample") is True:
        own.setdefault("temperature", 1.0)
    elif published.get("do_sample") is False and not given.keys() & {"top_k", "top_p", "min_p"}:
        own["temperature"] = 0.0
    try:
        defaults = Generation(**{name: value for name, value in own.items() if name not in given})
    except ValueError as error:
        raise ValueError(f"in the model's generation_config.json, {error}; give that setting yourself") from None
    return dataclasses.replace(defaults, **given)


def prompt_ids(tokenizer: Tokenizer, text: str, *, parse: bool = False, as_text: bool = False) -> list[int]:
    """Encode the start of a document. If `text` spells a template's tokens, `parse` or `as_text` must be given."""
    if not isinstance(text, str):
        raise ValueError(f"it is of type {type(text).__name__}; give a text or a list of texts")
    check_whole(text)
    marker = None if parse or as_text else tokenizer.marker_in(text)
    if marker:
        raise ValueError(
            f"it spells the special token {marker}; if you have applied a template yourself, give "
            "`parse_special_tokens`, and to have it read as letters `special_tokens_as_text`"
        )
    encode = tokenizer.encode_spelled if parse else tokenizer.encode
    ids, opening = encode(text).tolist(), tokenizer.opening.tolist()
    if not (parse and ids[:1] == opening):
        ids = opening + ids
    if ids or len(tokenizer.separator):
        return ids or tokenizer.separator.tolist()
    raise ValueError("it is empty, and this tokenizer has no token that begins a document; give some text")


def continuation(tokenizer: Tokenizer, text: str, written: Sequence[int]) -> str:
    """Return what `written` adds to `text`."""
    return tokenizer.decode_after(tokenizer.encode(text).tolist(), written)


def answer(tokenizer: Tokenizer, written: Sequence[int]) -> str:
    """Decode an answer without the blank that parts it from the generation prompt."""
    return tokenizer.decode(written).removeprefix(" ")


class AnswerStream:
    """Hands `stream` each piece of an answer once that is certain, since a character can take several tokens."""

    def __init__(self, tokenizer: Tokenizer, stream: Callable[[str], object]) -> None:
        self._tokenizer, self._stream, self._shown = tokenizer, stream, ""

    def __call__(self, written: list[list[int]]) -> None:
        self.show(answer(self._tokenizer, written[0]).rstrip("\ufffd"))

    def show(self, text: str) -> None:
        if piece := text[len(self._shown) :]:
            self._shown += piece
            self._stream(piece)


def write(
    model: "GPT",
    tokenizer: Tokenizer,
    prompts: list[list[int]],
    settings: Generation,
    stop_ids: Collection[int],
    on_token: Callable[[list[list[int]]], object] | None = None,
) -> list[list[int]]:
    """Return the ids that follow each prompt, all known to the tokenizer. `on_token` gets the ids so far.

    Each prompt has random numbers of its own.
    """
    from jsparse.inference.batching import generate
    from jsparse.models.sampling import Sampler

    known = np.isin(np.arange(model.config.vocab_size), tokenizer.ids)
    chosen = {name: getattr(settings, name) for name in _SAMPLER_SETTINGS} | {"top_k": settings.top_k or 0}
    return generate(
        model,
        prompts,
        Sampler(allowed=None if known.all() else known, **chosen),
        [settings.seed + i * _SEED_STRIDE for i in range(len(prompts))],
        max_new_tokens=settings.max_new_tokens,
        batch_size=settings.batch_size,
        stop_ids=stop_ids,
        on_token=on_token,
    )
