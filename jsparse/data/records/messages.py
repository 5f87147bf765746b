"""A chat's turns, tools and calls, from OpenAI's, ShareGPT's and other spellings to the one that templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from jsparse.data.records.values import as_text, check_nested, from_json, shown, truth, without_nulls

Message = dict[str, Any]
Call = dict[str, Any]

MAX_MESSAGES = 1000  # Finding the answers takes time that grows with the square of their number.
ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought")
_TRAINING_MARKS = ("weight", "loss_weight", "train", "trainable", "training", "loss", "loss_mask")
LOSS_MARKS = dict.fromkeys(_TRAINING_MARKS, True) | {"masked": False}
"""The keys that say whether a turn trains, each with the value that lets it."""

_VALUE_KEYWORDS = ("default", "const")  # Under these a schema may mean a null.
_CALL_ROLES = ("function_call", "tool_call")
_OTHER_SPELLINGS = (
    {"human": "user"}
    | dict.fromkeys(("gpt", "model", *_CALL_ROLES), "assistant")
    | dict.fromkeys(("observation", "function_response", "tool_response"), "tool")
)


def clean_messages(messages: Any) -> list[Message]:
    """Return messages that have a known `role` and text as `content`. Their other fields are kept for the template."""
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise ValueError(
            f"the messages are {shown(messages)}; give a list of objects with 'role' and 'content', as JSON"
        )
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"there are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}; split the chat")
    cleaned, legacy = [], False
    for number, given in enumerate(messages, 1):
        parsed = from_json(given)
        message = without_nulls(parsed) if isinstance(parsed, Mapping) else {}
        legacy = legacy or bool(message.get("function_call"))
        try:
            message = _message(message, given)
        except ValueError as error:
            raise ValueError(f"message {number} {error}") from None
        cleaned.append(message | {"role": "tool"} if legacy and message["role"] == "function" else message)
    check_nested(cleaned)
    return cleaned


def reasoning_of(message: Message) -> str:
    texts = (message.get(key) for key in REASONING_KEYS if message["role"] == "assistant")
    return next((text for text in texts if isinstance(text, str) and text.strip()), "")


def is_marked_off(message: Message) -> bool:
    return any(truth(message[mark]) != trains for mark, trains in LOSS_MARKS.items() if mark in message)


def is_answer(message: Message) -> bool:
    """Tell whether the turn carries a loss."""
    says = message["content"].strip() or "tool_calls" in message or reasoning_of(message)
    return message["role"] == "assistant" and bool(says) and not is_marked_off(message)


def _message(message: Message, given: Any) -> Message:
    role, content = message.pop("from", None), message.pop("value", None)  # ShareGPT's names.
    role, content = message.get("role", role), message.get("content", content)
    calls = parse_calls(message.pop("tool_calls", None)) + parse_calls(message.pop("function_call", None), bare=True)
    if not isinstance(role, str) or (content is None and not calls):
        raise ValueError(f"is {shown(given)}; give an object with 'role' and 'content'")
    role = role.strip().lower().replace("-", "_")
    if role in _CALL_ROLES:
        calls, content = calls + parse_calls(content, bare=True), None
    role = _OTHER_SPELLINGS.get(role, role)
    if role not in ROLES:
        raise ValueError(f"has the role {shown(role)}; give system, user, assistant or tool")
    for mark in LOSS_MARKS:
        if role == "assistant" and mark in message and truth(message[mark]) is None:
            raise ValueError(f"has the {mark!r} {shown(message[mark])}, and a turn trains fully or not; give 1 or 0")
    return message | {"role": role} | _joined(content) | ({"tool_calls": calls} if calls else {})


def _joined(content: Any) -> Message:
    """Return the `content`, and the reasoning, of a text or a list of parts."""
    joined = {"content": ""}
    if content is None:
        return joined
    for part in content if isinstance(content, list) else [content]:
        fields = without_nulls(part) if isinstance(part, Mapping) else {"text": part}
        key = fields["type"] if fields.get("type") in REASONING_KEYS else "content"
        text = fields.get("text", fields.get(key))
        if text is None and fields.get("type") in ("text", *REASONING_KEYS):
            text = fields.get("value")
        text = as_text(text)
        if not isinstance(text, str):
            raise ValueError(f"holds {shown(part)}, which is not text; mend or remove it")
        if is_marked_off(fields):
            raise ValueError("has a loss mark on a part of its content; mark whole turns")
        joined[key] = joined.get(key, "") + text
    return joined


def parse_tools(fields: dict[str, Any]) -> list[Any] | None:
    """Return the record's `tools` and `functions`, which are removed from `fields`."""
    tools = []
    for name in ("tools", "functions"):
        given = from_json(fields.pop(name, None)) or []
        if not isinstance(given, list):
            raise ValueError(f"{name!r} is {shown(given)}; give a list of objects")
        given = list(map(from_json, given))
        check_nested([given])
        tools += [_schema(tool if name == "tools" else _wrapped(tool)) for tool in given]
    return tools or None


def parse_calls(given: Any, *, bare: bool = False) -> list[Call]:
    """Parse one tool call or several. `bare` ones are only a function's name and arguments."""
    calls = from_json(given) or []
    parsed = []
    for call in map(from_json, calls if isinstance(calls, list) else [calls]):
        function = function_of(call)
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError(f"has the call {shown(call)}; give an object with 'name' and 'arguments'")
        call = _wrapped(call) if bare and function is call else call
        no_arguments: dict[str, Any] = {"arguments": {}} if function.get("arguments", "") is None else {}
        parsed.append(with_function(without_nulls(call), without_nulls({**function, **no_arguments})))
    return parsed


def function_of(item: Any) -> Any:
    """Return the part of a tool or a call that holds its name."""
    return item.get("function") or item if isinstance(item, Mapping) else item


def with_function(item: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    return item | {"function": function} if item.get("function") else function


def with_arguments(call: Call, arguments: Any) -> Call:
    return with_function(call, function_of(call) | {"arguments": arguments})


def without_undeclared_nulls(call: Call, tools: list[Any] | None) -> Call:
    function = function_of(call)
    for tool in map(function_of, tools or []):
        if isinstance(tool, dict) and tool.get("name") == function["name"] and "arguments" in function:
            parameters = from_json(tool.get("parameters")) or {}
            if isinstance(parameters, dict) and parameters.keys() <= {"type", "required"}:
                parameters = {"properties": {}}
            return with_arguments(call, _declared(function["arguments"], parameters))
    return call


def _wrapped(function: Any) -> dict[str, Any]:
    return {"type": "function", "function": function}


def _schema(value: Any, *, names: bool = False) -> Any:
    """Drop the nulls that a table added to a schema. With `names`, its keys name properties and are no keywords."""
    if isinstance(value, list):
        return list(map(_schema, value))
    if not isinstance(value, dict):
        return value
    literal = () if names else _VALUE_KEYWORDS
    return {
        key: item if key in literal else _schema(item, names=key == "properties" and not names)
        for key, item in value.items()
        if item is not None or key in literal
    }


def _declared(value: Any, schema: Any) -> Any:
    if isinstance(schema, dict) and isinstance(value, list):
        return [_declared(item, schema.get("items")) for item in value]
    known = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(value, dict) and isinstance(known, dict):
        return {key: _declared(item, known.get(key)) for key, item in value.items() if item is not None or key in known}
    return value
