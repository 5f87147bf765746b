"""Giving a chat to a template in the form that it reads, finding what it leaves out, and putting reasoning back."""

import functools
import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from jsparse.data.chat.template import PROBE, ChatTemplate
from jsparse.data.records.instructions import Conversation
from jsparse.data.records.messages import (
    LOSS_MARKS,
    REASONING_KEYS,
    Call,
    Message,
    function_of,
    is_marked_off,
    reasoning_of,
    with_arguments,
    with_function,
)
from jsparse.data.records.values import check_nested, from_json, shown
from jsparse.data.report import Ambiguous, Report

_REASONING, _BESIDE_CALL = "reasoning", "text beside a call"
_NULLS = "chats that train null arguments, as they have no 'tools' to tell whether a table added them"

_THINK, _END_THINK = "<think>", "</think>"
_CHANNEL, _END_CHANNEL = "<|channel>thought\n", "<channel|>"  # Gemma 4's marks.
_TURNED_OFF = (
    "the template's generation prompt turns reasoning off, and the answer has some "
    "(enable_thinking in a record's chat_template_kwargs may turn it on)"
)
_OPENER = re.compile(rf"\s*{_THINK}\s*")
_END_OF_INLINE_REASONING = re.compile(r"(?<!<think)\S(?=\s*</think>)")
_NUMBERED_PROBE = re.compile(rf"{PROBE}(\d+)x")


def fit_to_template(conversation: Conversation, template: ChatTemplate, report: Report) -> Conversation:
    """Put reasoning under the keys that `template` reads, and the arguments of calls in the form that it writes."""
    unread = [name for name in conversation.variables if name not in template.words]
    report.note_unused(unread, " in chat_template_kwargs")
    messages, has_nulls = [], False
    for message in conversation.messages:
        reasoning = reasoning_of(message)
        report.note_unused([key for key in message if _is_unused(message, key, reasoning, template)], " in a turn")
        if reasoning:
            keys = [key for key in REASONING_KEYS if key in template.words and not message.get(key)]
            message = message | dict.fromkeys(keys, reasoning)
        if calls := message.get("tool_calls"):
            given = (function_of(call).get("arguments") for call in calls)
            has_nulls |= any(isinstance(arguments, dict) and None in arguments.values() for arguments in given)
            if not _takes_arguments_as_text(template):
                message = message | {"tool_calls": list(map(_with_parsed_arguments, calls))}
        messages.append(message)
    report.counts[_NULLS] += has_nulls and not conversation.tools
    return replace(conversation, messages=messages)


class Lost(NamedTuple):
    """What a template leaves out of a chat. A turn is an index into its messages."""

    parts: list[tuple[str, int | None]]
    """Each message, call or list of tools in words, with its turn."""
    reasoning: set[int | None]
    text_beside_calls: set[int | None]

    def refuse_parts(self, of_turn: int | None = None) -> None:
        for part, turn in self.parts:
            if of_turn in (None, turn):
                raise ValueError(
                    f"the chat template leaves out {part}; remove that, or give a `chat_template` that writes it"
                )


def find_lost(conversation: Conversation, template: ChatTemplate, *, as_prompt: bool = False) -> Lost:
    """Put a numbered probe into each part of the chat, and look for the probes in the text."""
    parts: list[tuple[str, int | None]] = []

    def probe(part: str, turn: int | None) -> str:
        parts.append((part, turn))
        return f"{PROBE}{len(parts) - 1}x"

    def with_probed_name(item: Any, part: str, turn: int | None) -> Any:
        function = function_of(item)
        if not isinstance(function, dict):
            return item
        return with_function(item, function | {"name": f"{function.get('name', '')}{probe(part, turn)}"})

    tools = conversation.tools and [with_probed_name(tool, "'tools'", None) for tool in conversation.tools]
    messages = []
    for turn, message in enumerate(conversation.messages):
        probed, content, calls = dict(message), message["content"], message.get("tool_calls")
        if calls:
            part = f"'tool_calls' in message {turn + 1}"
            probed["tool_calls"] = [with_probed_name(call, part, turn) for call in calls]
        if reasoning := reasoning_of(message):
            probed |= dict.fromkeys(message.keys() & REASONING_KEYS, reasoning + probe(_REASONING, turn))
        is_inline = message["role"] == "assistant" and _END_THINK in content
        if last := is_inline and _END_OF_INLINE_REASONING.search(content):
            content = content[: last.end()] + probe(_REASONING, turn) + content[last.end() :]
        if content.strip():
            content += probe(_BESIDE_CALL if calls else f"message {turn + 1} ({message['role']})", turn)
        messages.append(probed | {"content": content})
    text = template.render(replace(conversation, messages=messages, tools=tools), as_prompt=as_prompt)
    written = set(_NUMBERED_PROBE.findall(text))
    lost = [part for number, part in enumerate(parts) if str(number) not in written]
    return Lost(
        [(part, turn) for part, turn in lost if part not in (_REASONING, _BESIDE_CALL)],
        {turn for part, turn in lost if part == _REASONING},
        {turn for part, turn in lost if part == _BESIDE_CALL},
    )


def restore_reasoning(answer: str, message: Message, template: ChatTemplate) -> str:
    """Put the reasoning of `message` before `answer`, from which the template has dropped it."""
    if "think" not in template.words:
        raise _no_place_for_reasoning("the chat template leaves out the reasoning even of a last answer")
    if "channel" in template.words and reasoning_of(message):
        return f"{_CHANNEL}{reasoning_of(message).strip()}\n{_END_CHANNEL}{answer}"
    rest = answer.rpartition(_END_THINK)[2].lstrip()
    if reasoning := reasoning_of(message):
        return f"{_THINK}\n{reasoning.strip()}\n{_END_THINK}\n\n{rest}"
    thought, _, said = message["content"].rpartition(_END_THINK)
    opener = "" if _OPENER.match(thought) else f"{_THINK}\n"
    blanks = said.removesuffix(said.lstrip())
    return f"{opener}{thought}{_END_THINK}{blanks}{rest}"


def join_to_prompt(prompt: str, answer: str) -> tuple[str, str]:
    """Return the prompt and the answer such that reasoning is opened once and closed once.

    An answer without reasoning follows an empty block that carries no loss, so the model is not taught to skip it.
    """
    if prompt.endswith(_CHANNEL):
        return (prompt, answer.removeprefix(_CHANNEL)) if _END_CHANNEL in answer else (prompt + _END_CHANNEL, answer)
    if prompt.endswith(_END_CHANNEL) and answer.startswith(_CHANNEL):
        raise _no_place_for_reasoning(_TURNED_OFF)
    thought, closed, said = answer.partition(_END_THINK)
    if opener := _OPENER.match(thought):
        thought = thought[opener.end() :]
    if prompt.rstrip().endswith(_THINK):
        return (prompt, thought + closed + said) if closed else (f"{prompt}\n{_END_THINK}\n\n", answer.lstrip())
    if closed and prompt.rstrip().endswith(_END_THINK):
        if thought.strip():
            raise _no_place_for_reasoning(_TURNED_OFF)
        return prompt, said.lstrip()
    return prompt, answer


def _no_place_for_reasoning(cause: str) -> Ambiguous:
    return Ambiguous(
        f"{cause}; give a `chat_template` that writes it, or train on the chat as it is with `whole_chats`"
    )


def _is_unused(message: Message, key: str, reasoning: str, template: ChatTemplate) -> bool:
    if key in ("role", "content", "tool_calls") or key in template.words or message[key] in (reasoning, "", [], {}):
        return False
    if key in LOSS_MARKS:
        return message["role"] != "assistant" and not is_marked_off(message)
    return (key, message["role"]) != ("name", "tool")  # The call before it has the name too.


def _with_parsed_arguments(call: Call) -> Call:
    text = function_of(call).get("arguments")
    if not isinstance(text, str):
        return call
    arguments = from_json(text) if text.strip() else {}
    if not isinstance(arguments, dict):
        raise ValueError(f"a call has the arguments {shown(text)}; give a JSON object")
    check_nested([arguments])
    return with_arguments(call, arguments)


@functools.lru_cache(4)
def _takes_arguments_as_text(template: ChatTemplate) -> bool:
    """Tell whether arguments that come as JSON text can stay so. Most templates would write them as a quoted string."""

    def written(arguments: object) -> str:
        call = {"id": "012345678", "type": "function", "function": {"name": "f", "arguments": arguments}}
        answer: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(ValueError):
            return template.render(Conversation([{"role": "user", "content": "Hello"}, answer], []))
        return ""

    sample = {"key": PROBE}
    as_text, as_object = written(json.dumps(sample)), written(sample)
    return json.dumps(sample) in as_text and (as_object in ("", as_text) or repr(sample) in as_object)
