"""Giving a chat to a template in the form that it reads, and finding out what it leaves out all the same."""

import functools
import json
import re
from dataclasses import replace
from typing import Any

from jsparse.data.chat_template import PROBE, ChatTemplate
from jsparse.data.instructions import Conversation
from jsparse.data.messages import LOSS_MARKS, REASONING_KEYS, Message, is_marked_off, reasoning_of
from jsparse.data.tally import Tally
from jsparse.data.template_limits import refusals_ignored
from jsparse.data.tools import Call, function_of, with_arguments, with_function
from jsparse.data.values import check_nested, from_json, shown

_REASONING = "chats whose reasoning the template leaves out, in some turns or in all"
_BESIDE_CALL = "chats in which the template leaves out the text beside a tool call"
_NULLS = "chats that train null arguments, as they have no 'tools' to tell whether a table added them"

_INLINE_REASONING = re.compile(r"(?<!<think)\S(?=\s*</think>)")
_PROBES = re.compile(rf"{PROBE}(\d+)x")


def fitted(conversation: Conversation, template: ChatTemplate, tally: Tally) -> Conversation:
    """With reasoning under the keys that `template` reads, and the arguments of calls in the form that it writes."""
    tally.unused([name for name in conversation.variables if name not in template.words], " in chat_template_kwargs")
    messages, nulls = [], False
    for message in conversation.messages:
        reasoning = reasoning_of(message)
        tally.unused([key for key in message if _is_unused(message, key, reasoning, template)], " in a turn")
        if reasoning:
            message = message | {key: reasoning for key in template.words & {*REASONING_KEYS} if not message.get(key)}
        if calls := message.get("tool_calls"):
            given = (function_of(call).get("arguments") for call in calls)
            nulls = nulls or any(isinstance(arguments, dict) and None in arguments.values() for arguments in given)
            message = message if _takes_text(template) else message | {"tool_calls": list(map(_parsed, calls))}
        messages.append(message)
    tally.counts[_NULLS] += nulls and not conversation.tools
    return replace(conversation, messages=messages)


def check_written(conversation: Conversation, template: ChatTemplate, tally: Tally) -> None:
    """Refuse a chat that would lose a turn, a call or a tool. Each gets a probe, which must be in the text."""
    parts: list[str] = []

    def probe(part: str) -> str:
        parts.append(part)
        return f"{PROBE}{len(parts) - 1}x"

    def renamed(item: Any, part: str) -> Any:
        if not isinstance(function := function_of(item), dict):
            return item
        return with_function(item, function | {"name": f"{function.get('name', '')}{probe(part)}"})

    tools = conversation.tools and [renamed(tool, "'tools'") for tool in conversation.tools]
    messages = []
    for number, message in enumerate(conversation.messages, 1):
        changes, content = dict[str, Any](), message["content"]
        if calls := message.get("tool_calls"):
            changes["tool_calls"] = [renamed(call, f"'tool_calls' in message {number}") for call in calls]
        if reasoning := reasoning_of(message):
            changes |= dict.fromkeys([k for k in message if k in REASONING_KEYS], reasoning + probe(_REASONING))
        if message["role"] == "assistant" and "</think>" in content and (end := _INLINE_REASONING.search(content)):
            content = content[: end.end()] + probe(_REASONING) + content[end.end() :]
        if content.strip():
            content += probe(_BESIDE_CALL if calls else f"message {number} ({message['role']})")
        messages.append(message | changes | {"content": content})
    written = set(_PROBES.findall(template.render(replace(conversation, messages=messages, tools=tools))[0]))
    lost = dict.fromkeys(part for number, part in enumerate(parts) if str(number) not in written)
    for part in lost:
        if part not in (_REASONING, _BESIDE_CALL):
            raise ValueError(
                f"the chat template leaves out {part}; remove that, or give a `chat_template` that writes it"
            )
    tally.counts.update(list(lost))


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
