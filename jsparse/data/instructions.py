"""Instruction records as people write them, checked and brought to a few forms."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

MAX_MESSAGES = 1000  # Finding the answers takes time that grows with the square of their number.
MAX_DEPTH = 32
NO_LOSS = -100
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")

_CHAT_FIELDS = ("messages", "conversations", "conversation")
_OTHER_SPELLINGS = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


@dataclass(frozen=True)
class Conversation:
    """`answers` are the places in `messages` of the turns that carry a loss."""

    messages: list[Message]
    answers: list[int]
    tools: Any = None


@dataclass(frozen=True)
class Labelled:
    """Token ids, and for each whether it carries a loss."""

    ids: list[int]
    answers: list[bool]


Instruction = Completion | Conversation | Labelled


def parse_instruction(record: Mapping[str, Any]) -> Completion | Conversation | None:
    """None for a record of another kind. A null counts as absent, as in tables that join records of several kinds."""
    prompt, completion = record.get("prompt"), record.get("completion")
    chat = next((record[key] for key in _CHAT_FIELDS if record.get(key) is not None), None)
    if chat is not None and (isinstance(chat, list) or "text" not in record):
        return _conversation(record, chat, 0)
    if prompt is None or completion is None:
        return None
    if isinstance(prompt, str) and isinstance(completion, str):
        if record.get("system"):
            raise ValueError("a plain 'prompt' has no place for 'system'; put it in the prompt, or write 'messages'")
        check_whole(prompt + completion)
        return Completion(prompt, completion)
    if isinstance(prompt, list) and isinstance(completion, list):
        return _conversation(record, prompt + completion, len(prompt))
    raise ValueError(
        f"'prompt' is {shown(prompt)} and 'completion' is {shown(completion)}; give two texts or two lists of messages"
    )


def parse_tokens(record: Mapping[str, Any], ids: list[int]) -> list[int] | Labelled:
    """`ids` without the padding of the record's `attention_mask`, and with its `labels`, as Transformers has both."""
    mask, labels = record.get("attention_mask"), record.get("labels")
    for name, values in (("attention_mask", mask), ("labels", labels)):
        if values is not None and not (isinstance(values, list) and len(values) == len(ids)):
            raise ValueError(f"{name!r} is {shown(values)}; give one number for each of the {len(ids):,} ids")
    kept = [i for i in range(len(ids)) if mask is None or mask[i]]
    if labels is None:
        return [ids[i] for i in kept]
    for i in kept:
        if not 0 <= ids[i] < 2**31 or labels[i] not in (ids[i], NO_LOSS):
            raise ValueError(
                f"the id {shown(ids[i])} has the label {shown(labels[i])}; give ids of the vocabulary, and as 'labels' "
                f"the same ids, unshifted, or {NO_LOSS}"
            )
    return Labelled([ids[i] for i in kept], [labels[i] != NO_LOSS and i != kept[0] for i in kept])


def clean_messages(messages: Any) -> list[Message]:
    """Messages that have a known `role` and text as `content`. Their other fields are kept for the template."""
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise ValueError(f"the messages are {shown(messages)}; give a list of objects with 'role' and 'content'")
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}; split the chat")
    _check_values(messages)
    return [_message(message, number) for number, message in enumerate(messages, 1)]


def check_whole(text: str) -> None:
    """JSON can spell one half of a surrogate pair, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds half a character, {text[error.start]!a}; mend or remove it") from None


def shown(value: Any) -> str:
    """The start of a value, for a message of one line."""
    return json.dumps(value, default=repr)[:40]


def _conversation(record: Mapping[str, Any], chat: Any, first: int) -> Conversation:
    tools = record.get("tools") or None
    if isinstance(tools, str):  # Tables hold lists of uneven objects as JSON text.
        with contextlib.suppress(ValueError, RecursionError):
            tools = json.loads(tools)
    _check_values([record.get("system"), tools])
    if not isinstance(tools, list | None):
        raise ValueError(f"'tools' is {shown(tools)}; give a list of objects")
    messages = clean_messages(chat)
    if messages and messages[0]["role"] != "system" and record.get("system"):
        messages, first = [_message({"role": "system", "content": record["system"]}, 0), *messages], first + 1
    answers = [
        i
        for i, message in enumerate(messages[first:], first)
        if message["role"] == "assistant"
        and message.get("weight") != 0
        and (message["content"].strip() or "tool_calls" in message)
    ]
    return Conversation(messages, answers, tools or None)


def _check_values(values: Iterable[Any], levels: int = MAX_DEPTH) -> None:
    for value in values:
        if isinstance(value, str):
            check_whole(value)
        elif isinstance(value, dict | list):
            if not levels:
                raise ValueError(f"the chat is nested too deeply, past {MAX_DEPTH} levels; mend or remove it")
            _check_values([*value, *value.values()] if isinstance(value, dict) else value, levels - 1)


def _message(given: Any, number: int) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, Mapping) else {}
    role, content = message.pop("from", None), message.pop("value", None)  # ShareGPT's names.
    role, content = message.get("role", role), message.get("content", content)
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    if not isinstance(role, str) or (content is None and "tool_calls" not in message):
        raise ValueError(f"message {number} is {shown(given)}; give an object with 'role' and 'content'")
    role = role.strip().lower()
    if (role := _OTHER_SPELLINGS.get(role, role)) not in ROLES:
        raise ValueError(f"message {number} has the role {shown(role)}; give system, user, assistant or tool")
    parts = [] if content is None else content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    for part, text in zip(parts, texts, strict=True):
        if not isinstance(text, str):
            raise ValueError(f"message {number} holds {shown(part)}, which is not text; mend or remove it")
    return message | {"role": role, "content": "".join(map(str, texts))}
