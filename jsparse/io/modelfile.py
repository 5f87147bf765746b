"""The `Modelfile` from which Ollama builds a model.

Without one, Ollama swaps the chat template for the most similar of its own, which lacks the default system prompt that
the model was tuned with, and it penalises repeated tokens. Its templates are in Go's language, so one is put together
from the texts that the model's Jinja template writes around the messages of a chat.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jsparse.data.chat.template import PROBE
from jsparse.data.tokenizers.base import Tokenizer

MODELFILE = "Modelfile"

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_TURNS = ("user", "assistant", "user")


class _Frame(NamedTuple):
    """What a template writes around the messages."""

    start: str
    """It stands before the first question of a chat that has no system prompt."""
    before_system: str
    after_system: str
    before_answer: str
    after_answer: str
    end: str
    """It follows the last question."""


def modelfile(tokenizer: Tokenizer) -> bytes:
    """Return the file for a model with this tokenizer, which llama.cpp's converter has written to `model.gguf`."""
    lines = ["# Convert this folder to model.gguf with llama.cpp's convert_hf_to_gguf.py first.", "FROM ./model.gguf"]
    if tokenizer.chat_template is not None:
        lines += _template(tokenizer)
    stops = [tokenizer.decode([id_]) for id_ in tokenizer.stop_ids]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    lines += [f"PARAMETER {name} {value}" for name, value in _sampling(tokenizer.generation).items()]
    return "".join(f"{line}\n" for line in lines).encode()


def _sampling(generation: Mapping[str, Any]) -> dict[str, float]:
    numbers = {name: value for name, value in generation.items() if type(value) in (int, float) and value < math.inf}
    settings = {name: numbers[name] for name in _SAMPLING if name in numbers}
    if generation.get("do_sample") is False:
        settings["temperature"] = 0
    settings["repeat_penalty"] = numbers.get("repetition_penalty", 1)
    if settings["repeat_penalty"] != 1:
        settings["repeat_last_n"] = -1  # Transformers penalises the tokens of the whole context.
    return settings


def _template(tokenizer: Tokenizer) -> Iterator[str]:
    alone, chat = _around(tokenizer, "user"), _around(tokenizer, *_TURNS)
    if alone is None:
        yield "# The chat template has no form in Ollama's language, so write a TEMPLATE here."
        return
    start, end = alone
    with_system = _around(tokenizer, "system", "user")
    system = with_system[:2] if with_system else [start, "\n\n"]  # Without a place of its own, it opens the question.
    answer = chat[1:3] if chat else [end, start]
    frame, rest = _Frame._make([start, *system, *answer, end]), [*answer, *answer, end]
    long_chat = (*_TURNS, *_TURNS[1:])
    is_exact = _around(tokenizer, *long_chat) == [start, *rest]
    if not is_exact or (with_system and _around(tokenizer, "system", *long_chat) != [*system, *rest]):
        yield "# This template equals the model's own for one question, and may differ from it in a longer chat."
    yield f'TEMPLATE """{_in_go(frame)}"""'


def _around(tokenizer: Tokenizer, *roles: str) -> list[str] | None:
    """Return the texts before, between and after messages of these `roles`, unless the template fails or moves them."""
    contents = [f"{PROBE}{turn}{PROBE}" for turn in range(len(roles))]
    try:
        text = tokenizer.chat.prompt_text([{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)])
    except ValueError:
        return None
    if tokenizer.begin_of_text is not None:  # Ollama adds that token itself.
        text = text.removeprefix(tokenizer.decode(tokenizer.opening))
    parts = re.split(f"({PROBE}[0-9]{PROBE})", text)
    return parts[::2] if parts[1::2] == contents else None


def _in_go(frame: _Frame) -> str:
    go = _Frame(*map(_literal, frame))
    system = go.before_system + "{{ .System }}" + go.after_system
    answer = go.before_answer + "{{ .Content }}" + go.after_answer
    lines = [
        "{{- if .System }}" + system,
        "{{- else }}" + go.start + "{{ end }}",
        "{{- range .Messages }}",
        '{{- if eq .Role "assistant" }}' + answer,
        '{{- else if ne .Role "system" }}{{ .Content }}{{ end }}',
        "{{- end }}" + go.end,
    ]
    return "\n".join(lines)


def _literal(text: str) -> str:
    """Return an action that writes `text`. It holds no character that a Modelfile drops, or that could end it."""
    escaped = re.sub(r'[^ -~\n]|["\\]', lambda found: f"\\U{ord(found[0]):08x}", text).replace("\n", r"\n")
    return '{{ "' + escaped + '" }}'
