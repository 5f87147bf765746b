"""Chat templates: Jinja in its sandbox, with the settings and names that templates for Transformers expect."""

import json
import re
import uuid
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from jsparse.data.chat.template_limits import LimitedTemplate, PastLimit
from jsparse.data.readers.decoding import read_whole
from jsparse.data.records.instructions import Conversation

MAX_TEMPLATE_CHARACTERS = 1 << 20

# Only words and the end-of-text token: a base model has never learned its other special tokens.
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

# Halves of characters, which no checked text holds.
_OPEN, _CLOSE = "\ud801", "\ud802"
PROBE = str(uuid.uuid4().int)
"""A text that no chat holds, and that a template leaves as it is."""

Span = tuple[int, int]


class ChatTemplate:
    """`variables` are the tokenizer's named tokens, such as `eos_token`."""

    def __init__(self, source: str, variables: Mapping[str, str], name: str = "the chat template") -> None:
        self.words = frozenset(re.findall(r"\w+", source))
        """The template can read no field or variable whose name is not among these."""
        options = {"trim_blocks": True, "lstrip_blocks": True, "extensions": [_Generation, "jinja2.ext.loopcontrols"]}
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.now().strftime, "documents": None}
        try:
            self._template = LimitedTemplate(source, helpers | dict(variables), {"tojson": _to_json}, **options)
        except Exception as error:  # Deep nesting fails in Python's compiler, not in Jinja's parser.
            line = f" at its line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise ValueError(f"{name} is not valid Jinja{line} ({_cause(error)}); mend it") from None

    def render(self, chat: Conversation, *, ask: bool = False) -> tuple[str, list[Span]]:
        """The text, and the spans in it of `{% generation %}` blocks. With `ask` it ends where an answer begins."""
        given = {"messages": chat.messages, "tools": chat.tools, "add_generation_prompt": ask}
        try:
            marked = self._template.render({**chat.variables, **given})
        except PastLimit:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(
                f"the chat template failed ({_cause(error)}); mend the messages, or give another `chat_template`"
            ) from None
        opened, spans = [], []
        for count, mark in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", marked)):
            if mark[0] == _OPEN:
                opened.append(mark.start() - count)
            elif opened:
                spans.append((opened.pop(), mark.start() - count))
        return marked.replace(_OPEN, "").replace(_CLOSE, ""), spans


def read_template(file: str) -> str:
    """The source in the file that `--chat_template` names."""
    if not Path(file).expanduser().is_file():
        raise ValueError(f"`chat_template` {file} is not a file; give one that holds a Jinja template")
    source = read_whole(Path(file).expanduser(), MAX_TEMPLATE_CHARACTERS)
    if not source.strip():
        raise ValueError(f"`chat_template` {file} is empty; give a file that holds a Jinja template")
    ChatTemplate(source, {}, f"`chat_template` {file}")
    return source


def with_tool_template(default: str, for_tools: str) -> str:
    """One template that chooses between the two as Transformers does. It is stored and exported as any other."""
    first, second = (source.removesuffix("\n") for source in (for_tools, default))  # As Jinja does with each.
    return f"{{% if tools +%}}{first}{_otherwise(second)}"


def writes_alike(source: str, earlier: str) -> bool:
    """Whether `source` is the template `earlier`, or that with another for tools."""
    return source == earlier or source.endswith(_otherwise(earlier.removesuffix("\n")))


def _otherwise(source: str) -> str:
    return f"{{%+ else +%}}{source}{{%+ endif %}}"


class _Generation(Extension):
    """`{% generation %}...{% endgeneration %}`, with which a template says what the assistant wrote."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        before, after = (nodes.Output([nodes.Const(mark)]) for mark in (_OPEN, _CLOSE))
        return nodes.Scope([before, *body, after]).set_lineno(line)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts the keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _cause(error: Exception) -> str:
    return " ".join(str(error).encode(errors="ignore").decode().split())[:300] or type(error).__name__
