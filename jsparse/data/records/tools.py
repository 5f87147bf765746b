"""Tools and their calls, in OpenAI's present and legacy forms, and without the nulls that a table adds."""

from collections.abc import Mapping
from typing import Any

from jsparse.data.records.values import check_nested, from_json, shown, without_nulls

Call = dict[str, Any]

_VALUE_KEYWORDS = ("default", "const")  # Where a schema may mean a null.


def parse_tools(fields: dict[str, Any]) -> list[Any] | None:
    """The record's `tools` and `functions`, which are removed from `fields`."""
    tools = []
    for name in ("tools", "functions"):
        given = from_json(fields.pop(name, None)) or []
        if not isinstance(given, list):
            raise ValueError(f"{name!r} is {shown(given)}; give a list of objects")
        check_nested([given := list(map(from_json, given))])
        tools += [_schema(tool if name == "tools" else _wrapped(tool)) for tool in given]
    return tools or None


def parse_calls(given: Any, *, bare: bool = False) -> list[Call]:
    """One call or several. `bare` ones are only a function's name and arguments."""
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
    """The part of a tool or a call that holds its name."""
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
    """With `names`, the keys are those of properties, and so no keywords."""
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
    if isinstance(schema, dict) and isinstance(value, dict) and isinstance(known := schema.get("properties"), dict):
        return {key: _declared(item, known.get(key)) for key, item in value.items() if item is not None or key in known}
    return value
