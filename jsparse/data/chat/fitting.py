"""Giving a chat to a template in the form that it reads, and finding out what it leaves out all the same."""

import functools
import json
import re
from dataclasses import replace
from typing import Any, NamedTuple

from jsparse.data.chat.template import PROBE, ChatTemplate
from jsparse.data.chat.template_limits import refusals_ignored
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

_INLINE_REASONING = re.compile(r"(?<!<think)\S(?=\s*</think>)")
_PROBES = re.compile(rf"{PROBE}(\d+)x")


def fitted(conversation: Conversation, template: ChatTemplate, report: Report) -> Conversation:
    """With reasoning under the keys that `template` reads, and the arguments of calls in the form that it writes."""
    report.unused([name for name in conversation.variables if name not in template.words], " in chat_template_kwargs")
    messages, nulls = [], False
    for message in conversation.messages:
        reasoning = reasoning_of(message)
        report.unused([key for key in message if _is_unused(message, key, reasoning, template)], " in a turn")
        if reasoning:
            message = message | {key: reasoning for key in template.words & {*REASONING_KEYS} if not message.get(key)}
        if calls := message.get("tool_calls"):
            given = (function_of(call).get("arguments") for call in calls)
            nulls = nulls or any(isinstance(arguments, dict) and None in arguments.values() for arguments in given)
            message = message if _takes_text(template) else message | {"tool_calls": list(map(_parsed, calls))}
        messages.append(message)
    report.counts[_NULLS] += nulls and not conversation.tools
    return replace(conversation, messages=messages)


class Lost(NamedTuple):
    """What a template leaves out of a chat. Turns are places in its messages."""

    parts: list[str]
    """Turns, calls and tools, in words."""
    reasoning: set[int]
    text_beside_calls: set[int]

    def refuse_parts(self) -> None:
        if self.parts:
            raise ValueError(
                f"the chat template leaves out {self.parts[0]}; remove that, or give a `chat_template` that writes it"
            )


def find_lost(conversation: Conversation, template: ChatTemplate, *, ask: bool = False) -> Lost:
    """Each part of the chat gets a probe, which is then looked for in the text."""
    parts: list[tuple[str, int]] = []

    def probe(part: str, turn: int = 0) -> str:
        parts.append((part, turn))
        return f"{PROBE}{len(parts) - 1}x"

    def renamed(item: Any, part: str) -> Any:
        if not isinstance(function := function_of(item), dict):
            return item
        return with_function(item, function | {"name": f"{function.get('name', '')}{probe(part)}"})

    tools = conversation.tools and [renamed(tool, "'tools'") for tool in conversation.tools]
    messages = []
    for turn, message in enumerate(conversation.messages):
        changes, content = dict[str, Any](), message["content"]
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [renamed(call, f"'tool_calls' in message {turn + 1}") for call in calls]
        if reasoning := reasoning_of(message):
            changes |= dict.fromkeys([k for k in message if k in REASONING_KEYS], reasoning + probe(_REASONING, turn))
        if message["role"] == "assistant" and "</think>" in content and (end := _INLINE_REASONING.search(content)):
            content = content[: end.end()] + probe(_REASONING, turn) + content[end.end() :]
        if content.strip():
            content += probe(_BESIDE_CALL if calls else f"message {turn + 1} ({message['role']})", turn)
        messages.append(message | changes | {"content": content})
    written = set(_PROBES.findall(template.render(replace(conversation, messages=messages, tools=tools), ask=ask)[0]))
    lost = [part for number, part in enumerate(parts) if str(number) not in written]
    return Lost(
        [part for part, _ in lost if part not in (_REASONING, _BESIDE_CALL)],
        {turn for part, turn in lost if part == _REASONING},
        {turn for part, turn in lost if part == _BESIDE_CALL},
    )


def _is_unused(message: Message, key: str, reasoning: str, template: ChatTemplate) -> bool:
    if key in ("role", "content", "tool_calls") or key in template.words or message[key] in (reasoning, "", [], {}):
        return False
    if key in LOSS_MARKS:
        return message["role"] != "assistant" and not is_marked_off(message)
    return (key, message["role"]) != ("name", "tool")  # The call before it has the name too.


def _parsed(call: Call) -> Call:
    if not isinstance(text := function_of(call).get("arguments"), str):
        return call
    if not isinstance(arguments := from_json(text) if text.strip() else {}, dict):
        raise ValueError(f"a call has the arguments {shown(text)}; give a JSON object")
    check_nested([arguments])
    return with_arguments(call, arguments)


@functools.lru_cache(4)
def _takes_text(template: ChatTemplate) -> bool:
    """Whether arguments that come as JSON text can stay so. Most templates would write them as a quoted string."""

    def written(arguments: Any) -> str:
        call = {"id": "012345678", "type": "function", "function": {"name": "f", "arguments": arguments}}
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        with refusals_ignored():
            return template.render(Conversation(turns, []))[0]  # type: ignore[arg-type]
        return ""

    sample = {"key": PROBE}
    as_text, as_object = written(json.dumps(sample)), written(sample)
    return json.dumps(sample) in as_text and (as_object in ("", as_text) or repr(sample) in as_object)


_OPEN, _CLOSE = "<think>", "</think>"
_OPENER = re.compile(rf"\s*{_OPEN}\s*")


def knows_reasoning(template: ChatTemplate) -> bool:
    """Whether the template is that of a model which reasons."""
    return bool(template.words & {"think", "reasoning_content", "reasoning", "thinking", "thought"})


def with_reasoning(answer: str, message: Message, template: ChatTemplate) -> str:
    """`answer`, from which the template has dropped the reasoning of `message`, with that before it again."""
    if "think" not in template.words:
        raise _lost("the chat template leaves out the reasoning even of a last answer")
    rest = answer.rpartition(_CLOSE)[2].lstrip()
    if reasoning := reasoning_of(message):
        return f"{_OPEN}\n{reasoning.strip()}\n{_CLOSE}\n\n{rest}"
    thought, _, said = message["content"].rpartition(_CLOSE)
    opener = "" if _OPENER.match(thought) else f"{_OPEN}\n"
    return f"{opener}{thought}{_CLOSE}{said.removesuffix(said.lstrip())}{rest}"


def joined(prompt: str, answer: str) -> tuple[str, str]:
    """The prompt and the answer, such that reasoning is opened once and closed once.

    An answer without reasoning follows an empty block that carries no loss, so the model is not taught to skip it.
    """
    thought, closed, said = answer.partition(_CLOSE)
    thought = thought[opener.end() :] if (opener := _OPENER.match(thought)) else thought
    if prompt.rstrip().endswith(_OPEN):
        return (prompt, thought + closed + said) if closed else (f"{prompt}\n{_CLOSE}\n\n", answer.lstrip())
    if closed and prompt.rstrip().endswith(_CLOSE):
        if thought.strip():
            raise _lost("the template's generation prompt turns reasoning off, and the answer has some")
        return prompt, said.lstrip()
    return prompt, answer


def _lost(cause: str) -> Ambiguous:
    return Ambiguous(
        f"{cause}; give a `chat_template` that writes it, or train on the chat as it is with `whole_chats`"
    )
