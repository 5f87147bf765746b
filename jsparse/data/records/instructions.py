"""Instruction records as people write them, checked and brought to a few forms.

The parsers take a record's fields, without nulls, and remove those that they read.
"""

from dataclasses import dataclass, field
from typing import Any

from jsparse.config.data import CHAT_FIELDS, PASSAGE_FIELDS, SYSTEM_FIELDS
from jsparse.data.records.messages import Message, clean_messages, is_answer, parse_tools, without_undeclared_nulls
from jsparse.data.records.values import as_text, check_nested, check_whole, from_json, shown, without_nulls


@dataclass(frozen=True)
class Completion:
    """A prompt and its completion. `chat` is the same as a chat, if only a chat has a place for `chat_fields`."""

    prompt: str
    completion: str
    chat: "Conversation | None" = None
    chat_fields: tuple[str, ...] = ()
    is_one_text: bool = False
    """Whether the two were cut from one text, so that they can only be joined again."""


@dataclass(frozen=True)
class Conversation:
    """A chat. `answers` are the indices of the `messages` that carry a loss, and `variables` are for the template."""

    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None = None
    variables: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Labelled:
    """Token ids, and for each whether it carries a loss."""

    ids: list[int]
    answers: list[bool]


Instruction = Completion | Conversation | Labelled


@dataclass(frozen=True)
class Scored:
    """An instruction with the record's numeric fields. With `rejected`, it is the chosen answer of a pair."""

    instruction: Instruction
    numbers: dict[str, float]
    rejected: Completion | Conversation | None = None


_OF_A_CHAT = (*SYSTEM_FIELDS, *PASSAGE_FIELDS, "history", "tools", "functions")


def parse_instruction(fields: dict[str, Any]) -> Completion | Conversation | None:
    """Parse a chat, or a prompt and its completion. A record of another form gives `None`."""
    chat = next((name for name in CHAT_FIELDS if name in fields), None)
    if chat and ("text" not in fields or isinstance(from_json(fields[chat]), list)):
        return conversation_of(fields, from_json(fields.pop(chat)), 0)
    if "prompt" not in fields or "completion" not in fields:
        return None
    prompt, completion = as_text(fields.pop("prompt")), as_text(fields.pop("completion"))
    if isinstance(prompt, str) and isinstance(completion, str):
        check_whole(prompt + completion)
        if beside := tuple(name for name in _OF_A_CHAT if fields.get(name)):
            return Completion(prompt, completion, question_and_answer(prompt, completion, fields), beside)
        return Completion(prompt, completion)
    if isinstance(prompt, list) and isinstance(completion, list):
        return conversation_of(fields, prompt + completion, len(prompt))
    raise ValueError(
        f"'prompt' is {shown(prompt)} and 'completion' is {shown(completion)}; give two texts or two lists of messages"
    )


def parse_alpaca(fields: dict[str, Any]) -> Conversation | None:
    """Parse an `instruction` with its answer, which Alpaca calls `output` and Dolly `response`."""
    answer = next((name for name in ("output", "response") if name in fields), None)
    if "instruction" not in fields or answer is None:
        return None
    return question_and_answer(_take_text(fields, "instruction"), _take_text(fields, answer), fields)


def question_and_answer(question: str, answer: str, fields: dict[str, Any]) -> Conversation:
    """Return the chat in which `input` and `context` follow the question, and `history` holds earlier pairs."""
    texts = [question, *(_take_text(fields, name) for name in PASSAGE_FIELDS)]
    history = from_json(fields.pop("history", None)) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f"'history' is {shown(history)}; give a list of pairs, each a question and its answer")
    asked = "\n\n".join(text for text in texts if text.strip())
    chat = [
        {"role": role, "content": content}
        for pair in (*history, (asked, answer))
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return conversation_of(fields, chat, 0)


def _take_text(fields: dict[str, Any], name: str) -> str:
    text = as_text(fields.pop(name, ""))
    if not isinstance(text, str):
        raise ValueError(f"{name!r} is {shown(text)}, which is not text; mend or remove it")
    return text


def conversation_of(fields: dict[str, Any], chat: Any, first: int) -> Conversation:
    """Parse `chat` with the record's system prompt and tools. Turns before `first` carry no loss."""
    messages, tools = clean_messages(chat), parse_tools(fields)
    for name in SYSTEM_FIELDS:
        if not (messages and fields.get(name)):
            fields.pop(name, None)
        else:
            (system,) = clean_messages([{"role": "system", "content": fields[name]}])
            if messages[0]["role"] != "system":
                messages, first = [system, *messages], first + 1
            if messages[0]["content"].strip() == system["content"].strip():
                del fields[name]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = [without_undeclared_nulls(call, tools) for call in message["tool_calls"]]
    answers = [i for i, message in enumerate(messages) if is_answer(message) and i >= first]
    return Conversation(messages, answers, tools, _variables(fields))


def _variables(fields: dict[str, Any]) -> dict[str, Any]:
    variables = from_json(fields.pop("chat_template_kwargs", None)) or {}
    if not isinstance(variables, dict):
        raise ValueError(f"'chat_template_kwargs' is {shown(variables)}; give an object")
    variables = without_nulls(variables)
    check_nested([variables])
    if taken := variables.keys() & {"messages", "tools", "add_generation_prompt"}:
        raise ValueError(f"'chat_template_kwargs' holds {min(taken)!r}, which is set from the record; remove it there")
    return variables
