"""Chat templates: Jinja's sandbox, with the settings and names that templates for Transformers expect."""

import json
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jsparse.data.records.instructions import Conversation
from jsparse.data.records.messages import REASONING_KEYS, Message, reasoning_of

MAX_TEMPLATE_CHARACTERS = 1 << 20
MISTRAL_THINK = "[THINK]"

# It has only words and the end-of-text token, as a base model has never learned its other special tokens.
PLAIN = """\
{% for message in messages %}
    {% if message.role == 'assistant' %}
        {{- 'Assistant:' }}{% generation %}{{ ' ' + message.content ~ eos_token }}{% endgeneration %}{{ '\\n\\n' -}}
    {% elif message.role == 'user' %}
        {{- 'User: ' + message.content + '\\n\\n' -}}
    {% elif message.role in ('system', 'developer') %}
        {{- 'System: ' + message.content + '\\n\\n' -}}
    {% else %}
        {{- raise_exception('the plain template has no place for a ' + message.role + ' turn') -}}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}Assistant:{% endif %}"""

PROBE = str(uuid.uuid4().int)
"""A text that no chat holds, and that a template leaves as it is. It shows where a part of a chat ends up."""

# These mark a generation block. They are lone surrogates, which no checked text holds.
_OPEN, _CLOSE = "\ud801", "\ud802"
_MARKS = re.compile(f"[{_OPEN}{_CLOSE}]")

Span = tuple[int, int]


class ChatTemplate:
    """A compiled template. Compiling and rendering can take any time and memory, so only `worker.py` builds one.

    `variables` are the tokenizer's named tokens, such as `eos_token`, and `now` is the time that `strftime_now` writes.
    """

    def __init__(self, source: str, variables: Mapping[str, str], name: str, now: datetime) -> None:
        self.words = words_of(source)
        extensions = [_Generation, "jinja2.ext.loopcontrols"]
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise_exception, "strftime_now": now.strftime, "documents": None}
        try:
            self._template = environment.from_string(source, helpers | dict(variables))
        except MemoryError:
            raise
        except Exception as error:  # Deep nesting fails in Python's compiler, not in Jinja's parser.
            line = f" at its line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise ValueError(f"{name} is not valid Jinja{line} ({_cause(error)}); mend it") from None
        self._template.globals = dict(self._template.globals)  # Each rendering copies it, and a ChainMap is slow.
        self._reads_reasoning_as_a_part = MISTRAL_THINK in source and self._writes_a_part_as_reasoning()

    def _writes_a_part_as_reasoning(self) -> bool:
        """Mistral's templates look for reasoning in a turn's content. Others with their marks may read a key."""
        answer = _with_reasoning_as_a_part({"role": "assistant", "content": "Yes", "thinking": PROBE})
        with suppress(Exception):  # A template is a program, and can raise anything.
            return MISTRAL_THINK + PROBE in self._template.render(messages=[{"role": "user", "content": "Hi"}, answer])
        return False

    def render(self, chat: Conversation, *, as_prompt: bool = False) -> str:
        """Return the text of `chat`. With `as_prompt` it ends where the next answer begins."""
        return self.render_with_blocks(chat, as_prompt=as_prompt)[0]

    def render_with_blocks(self, chat: Conversation, *, as_prompt: bool = False) -> tuple[str, list[Span]]:
        """Return the text of `chat`, and the spans that `{% generation %}` blocks wrote in it."""
        messages = chat.messages
        if self._reads_reasoning_as_a_part:
            messages = list(map(_with_reasoning_as_a_part, messages))
        given = {"messages": messages, "tools": chat.tools, "add_generation_prompt": as_prompt}
        try:
            marked = self._template.render(chat.variables | given)
        except MemoryError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(
                f"the chat template failed ({_cause(error)}); mend the messages, or give another `chat_template`"
            ) from None
        if _OPEN not in marked and _CLOSE not in marked:
            return marked, []
        opened, spans = [], []
        for marks_before, mark in enumerate(_MARKS.finditer(marked)):
            position = mark.start() - marks_before
            if mark[0] == _OPEN:
                opened.append(position)
            elif opened:
                spans.append((opened.pop(), position))
        return marked.replace(_OPEN, "").replace(_CLOSE, ""), spans


def _with_reasoning_as_a_part(message: Message) -> Message:
    if not (reasoning := reasoning_of(message)):
        return message
    parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message["content"]}]
    return {key: value for key, value in message.items() if key not in REASONING_KEYS} | {"content": parts}


def words_of(source: str) -> frozenset[str]:
    """Return the words in a template. It can read no field or variable whose name is not among them."""
    return frozenset(re.findall(r"\w+", source))


def knows_reasoning(words: frozenset[str]) -> bool:
    """Tell whether the template with these `words` is that of a reasoning model."""
    return not words.isdisjoint({"think", *REASONING_KEYS})


def with_tool_template(default: str, for_tools: str) -> str:
    """Return one template that chooses between the two as Transformers does."""
    for_tools = for_tools.removesuffix("\n")  # Jinja drops the last line end of each.
    return f"{{% if tools +%}}{for_tools}{_else_branch(default)}"


def writes_alike(source: str, other: str) -> bool:
    """Tell whether `source` is the template `other`, or is that together with one for tools."""
    return source == other or source.endswith(_else_branch(other))


def _else_branch(source: str) -> str:
    return "{%+ else +%}" + source.removesuffix("\n") + "{%+ endif %}"


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with its verdicts remembered. They follow from types alone, and took half of a rendering."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        key = type(obj), attr
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class _Generation(Extension):
    """The tag `{% generation %}...{% endgeneration %}`, with which a template says what the assistant wrote."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        before, after = (nodes.Output([nodes.Const(mark)]) for mark in (_OPEN, _CLOSE))
        return nodes.Scope([before, *body, after]).set_lineno(line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Write JSON as Transformers does. Jinja's own filter sorts the keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _cause(error: Exception) -> str:
    return " ".join(str(error).encode(errors="ignore").decode().split())[:300] or type(error).__name__
