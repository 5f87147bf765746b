"""Jinja's sandbox with a limit on time and memory, since a chat template is a stranger's program.

Nothing can interrupt a call into C, and a library may not set signals or limit its process. So the template is metered:
every value that it makes is measured, and an operation that could make far more than it is given is judged beforehand.
A size is in characters, and an item of a list or a mapping counts as `_ITEM` of them.
"""

import contextlib
import functools
import re
import string
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from types import BuiltinMethodType, GeneratorType, MethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 5
"""Of the processor, for one rendering."""
MAX_VALUE, MAX_TOTAL = 2**20, 2**26
"""Of one value, the text included, and of all that one rendering makes. Both grow with the chat."""
GROWTH = 16

_ITEM, _BIT = 32, 256  # Arithmetic is quadratic, so a number may have only some thousand bits.
_SCANS = 256  # Passes of a string's method over the largest value: about a second.
# Filters and methods whose result can be their input times an argument, and those whose time is its square.
_MULTIPLYING = frozenset(
    "batch center expandtabs indent join ljust replace rjust round slice strftime to_bytes tojson translate urlize "  # noqa: SIM905
    "wordwrap zfill".split()
)
_QUADRATIC = frozenset("decode dict encode fromkeys pprint striptags sum urlize wordwrap".split())  # noqa: SIM905
_FORMATTING = frozenset(["format", "format_map"])
_JUDGED = _MULTIPLYING | _QUADRATIC | _FORMATTING
_FLAT = (str, bytes, range)
_SMALL = frozenset([bool, float, type(None), jinja2.Undefined])
_PLAIN_METHODS = frozenset(
    ["get", "items", "keys", "values", "startswith", "endswith", "strip", "lstrip", "rstrip", "split"]
)
_SLOW_TESTS = frozenset("== != < <= > >= eq equalto ge greaterthan gt in le lessthan lower lt ne upper".split())  # noqa: SIM905
_SCOPES = frozenset(["_loop_vars", "_block_vars"])  # Arguments that Jinja adds to a call.
_DIVIDING_TESTS = frozenset(["odd", "even", "divisibleby"])
_DICT_NAMES = frozenset(dir(dict))
_LOOP_NAMES = frozenset(["first", "last", "index", "index0", "length", "previtem", "nextitem"])
_SAFE_NAMES = {dict: _PLAIN_METHODS, str: _PLAIN_METHODS, LoopContext: _LOOP_NAMES}

_current = threading.local()


class PastLimit(ValueError):
    """The fault of the template and not of one record, so it is never skipped or tried again."""


@contextlib.contextmanager
def refusals_ignored() -> Iterator[None]:
    """For trying what a template makes of a chat that it may well refuse."""
    try:
        yield
    except PastLimit:
        raise
    except ValueError:
        pass


class LimitedTemplate:
    def __init__(self, source: str, names: Mapping[str, Any], filters: Mapping[str, Any], **options: Any) -> None:
        """`names` and `filters` are added to Jinja's own, and `options` are its environment's."""
        environment = _Sandbox(optimized=False, **options)
        environment.filters = {name: _metered(name, f) for name, f in (environment.filters | dict(filters)).items()}
        environment.tests |= {name: _timed(name, environment.tests[name]) for name in _SLOW_TESTS | _DIVIDING_TESTS}
        environment.filters |= {"_made": _made, "_sliced": _sliced, "_turn": _turn}
        environment.globals |= {"namespace": _Namespace, "lipsum": None}
        tree = _Metering().visit(environment.parse(source)).set_environment(environment)
        self._template = environment.from_string(tree, environment.globals | dict(names))
        self._template.globals = dict(self._template.globals)  # Each rendering copies it, and a ChainMap is slow.

    def render(self, variables: Mapping[str, Any]) -> str:
        _current.meter = _Meter(variables)
        try:
            return self._template.render(variables)
        finally:
            del _current.meter  # Without one, Jinja's compiler cannot evaluate anything either.


class _Meter:
    """One rendering's account. The chat is measured only if the limits that hold for any chat are reached."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        self.variables: Mapping[str, Any] | None = variables
        self.turns = len(variables["messages"])
        self.spent, self.value, self.total = 0, MAX_VALUE, MAX_TOTAL
        self.began: float | None = None
        self.watched_from = time.monotonic() + 0.01

    def spend(self, size: int) -> None:
        self.spent += size
        if size > self.value or self.spent > self.total:
            self.allow(size)
        if time.monotonic() > self.watched_from:  # It is cheaper to read, but goes on while the process is suspended.
            self.began, self.watched_from = self.began or time.thread_time(), time.monotonic() + 0.01
            if time.thread_time() - self.began > MAX_SECONDS:
                raise _past(f"{MAX_SECONDS} seconds")

    def allow(self, size: float) -> None:
        if size > self.value or self.spent > self.total:
            self._grow()
        if size > self.value:
            raise _past(f"{self.value:,} characters in one value")
        if self.spent > self.total:
            raise _past(f"{self.total:,} characters and steps in all")

    def measure(self, value: Any) -> int:
        if (size := _size(value, self.value)) > self.value:
            self._grow()
            return _size(value, self.value)
        return size

    def _grow(self) -> None:
        if self.variables is not None:
            room, self.variables = GROWTH * _size(self.variables, 2**40), None
            self.value, self.total = self.value + room, self.total + room * (self.turns + 4)


def _past(limit: str) -> PastLimit:
    return PastLimit(f"the chat template went past its limit of {limit}; mend it, or give another `chat_template`")


def _size(value: Any, enough: int) -> int:
    """About the length of `value` written out, where a part counts each time that it occurs. It stops at `enough`."""
    size, level, depth = 0, [value], 0
    while level and size <= enough:
        parts: list[Any] = []
        for item in level:
            if isinstance(item, _FLAT):
                size += len(item)
            elif isinstance(item, int):
                size += item.bit_length() * (_BIT if item.bit_length() > 64 else 1)
            elif isinstance(item, MethodType):
                parts.append(item.__self__)
            elif isinstance(item, Collection):
                if (size := size + (_ITEM + depth) * len(item)) > enough:
                    break
                parts += [*item, *item.values()] if isinstance(item, Mapping) else item
        level, depth = parts, depth + 1
    return size


def _made(value: Any) -> Any:
    meter, kind = _current.meter, type(value)
    if kind is GeneratorType:
        return (_turn(item) for item in value)
    small = kind in _SMALL or (kind is int and -(2**64) < value < 2**64)
    meter.spend(len(value) if kind is str else 1 if small else meter.measure(value))
    return value


def _sliced(value: Any) -> Any:
    """It is no larger than what it was cut from, so only the copy counts."""
    _current.meter.spend(len(value) * (1 if isinstance(value, _FLAT) else _ITEM))
    return value


def _turn(value: Any, pieces: int = 1) -> Any:
    """A turn of a loop that writes up to `pieces`."""
    _current.meter.spend(_ITEM + 8 * pieces)
    return value


def _judge(name: str, subject: Any, arguments: list[Any], scans: int) -> None:
    """Refuse the filter or method `name` if it could go past the limit. It may read the largest value `scans` times."""
    meter = _current.meter
    if name == "replace" and len(arguments) > 1 and type(subject) is type(arguments[0]) is type(arguments[1]) is str:
        return meter.allow(subject.count(arguments[0]) * len(arguments[1]))
    length = len(subject) if isinstance(subject, Sized) else 1
    if name in _FORMATTING:
        return meter.allow(_formatted(str(subject), "{", meter.measure(arguments)))
    if name in ("dict", "fromkeys"):  # Keys can be made to share a hash.
        return meter.allow(max((len(a) for a in arguments if isinstance(a, list | tuple)), default=0) ** 2 / _SCANS)
    if name in _QUADRATIC:
        meter.allow(meter.measure([subject, arguments]) ** 2 / _SCANS)
    if name not in _MULTIPLYING:
        return meter.allow(length * max((len(a) for a in arguments if isinstance(a, str | bytes)), default=0) / scans)
    factor = max((abs(a) if isinstance(a, int) else meter.measure(a) for a in arguments), default=1)
    meter.allow(max(1, length if name == "join" else meter.measure(subject)) * factor)


def _formatted(form: str, mark: str, values: int) -> float:
    """The most that a format string with fields that begin with `mark` can give."""
    if mark == "%":
        fields = re.findall(r"%(?:%|(?:\([^%()]*\))?([-+ #.*(\d]*))", form)
    else:
        fields = [spec for _, _, spec, _ in string.Formatter().parse(form) if spec is not None]
    if any(re.search(r"\d{8}|" + (r"^\(|\*" if mark == "%" else "{"), field) for field in fields):
        return float("inf")  # The width is an argument, or huge.
    return len(form) + sum(values + sum(map(int, re.findall(r"\d+", field))) for field in fields)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _metered(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    place = hasattr(function, "jinja_pass_arg")  # Of the filtered value, after Jinja's own argument.

    @functools.wraps(function)
    def call(*arguments: Any, **named: Any) -> Any:
        meter = _current.meter
        if len(arguments) + len(named) == place + 1 and name not in _JUDGED:
            return _made(function(*arguments))
        if name in ("join", "sum"):
            arguments = tuple(map(_listed, arguments))
        rest = list(arguments[place + 1 :])
        if named:
            rest += [named[key] for key in sorted(named, reverse=True)]  # For replace: old, new, count.
        if name == "format":
            meter.allow(_formatted(str(arguments[place]), "%", meter.measure(rest)))
        elif name in _JUDGED or (rest and name not in ("default", "d")):
            _judge(name, arguments[place], rest, 4)
        return _made(function(*arguments, **named))

    return call


def _timed(name: str, test: Any) -> Callable[..., Any]:
    @functools.wraps(test)
    def call(*arguments: Any, **named: Any) -> Any:
        _current.meter.spend(1)
        if name in _DIVIDING_TESTS and isinstance(arguments[0], str | bytes):
            raise TypeError("only a number can be divided")  # For a string, % would format.
        return test(*arguments, **named)

    return call


class _Namespace(Namespace):
    """It can change after it was measured, so it does not show what it holds."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**", "%"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _current.meter
        if operator == "%" and isinstance(left, str | bytes):
            meter.allow(_formatted(str(left), "%", meter.measure(right)))
        elif operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
            meter.allow(left.bit_length() * right * _BIT)
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            meter.allow(count * meter.measure(repeated))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:  # type: ignore[override]
        if type(function) is BuiltinMethodType and function.__name__ in _PLAIN_METHODS and named.keys() <= _SCOPES:
            if arguments and type(arguments[0]) is str and len(arguments[0]) > _SCANS:
                _judge(function.__name__, function.__self__, list(arguments), _SCANS)
            return _made(function(*arguments))
        if not isinstance(function, Macro | jinja2.Undefined):
            method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
            name, subject = getattr(method, "__name__", ""), getattr(function, "__self__", None)
            subject = getattr(method, "__self__", subject)
            if name in _JUDGED:
                arguments = tuple(map(_listed, arguments))
            rest = [*arguments, *(value for key, value in named.items() if key not in _SCOPES)]
            if name == "join" and rest:  # The filter takes them the other way round.
                subject, rest = rest[0], [subject]
            _judge(name, "x" * _SCANS if name == "strftime" else subject, rest, _SCANS)
        return _made(super().call(context, function, *arguments, **named))

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The commonest cases go round the sandbox's slow checks, which pays for the metering."""
        if (kind := type(obj)) is dict and attribute not in _DICT_NAMES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_NAMES.get(kind, ()) or (kind is _Namespace and attribute[0] != "_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        return super().getattr(obj, attribute)

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:  # type: ignore[override]
        meter, listed = _current.meter, list(pieces)
        meter.spend(sum(map(len, listed)))
        return "".join(listed)


class _Metering(NodeTransformer):
    """Puts the meter where the sandbox has no hook: in loops, and around operators, literals and what is written."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            pieces = nodes.Const(sum(len(output.nodes) for output in node.find_all(nodes.Output)))
            node.body.insert(0, nodes.ExprStmt(_through("_turn", nodes.Const(None), pieces), lineno=node.lineno))
            node.test = node.test and _through("_turn", node.test)
        elif isinstance(node, nodes.Output | nodes.Concat):
            free = nodes.TemplateData | nodes.Const | nodes.Filter | nodes.Call  # They are there, or were measured.
            node.nodes = [
                part if isinstance(part, free) and getattr(part, "name", "") != "_sliced" else _through("_made", part)
                for part in node.nodes
            ]
        elif isinstance(node, nodes.Add) and isinstance(node.left, nodes.Filter) and node.left.name == "_made":
            inner = node.left.node  # A sum within a sum is measured with it, unless both add more than constants.
            if isinstance(inner, nodes.Add) and any(map(_is_constant, (inner.left, node.right))):
                node.left = inner
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("_sliced", node)
        return _through("_made", node) if isinstance(node, nodes.Expr) and _costs(node) else node


def _costs(node: nodes.Expr) -> bool:
    """Whether `node` can make a value, or take long."""
    if isinstance(node, nodes.Compare):
        return not all(_is_constant(part.expr) for part in node.ops)
    if isinstance(node, nodes.Name | nodes.Tuple):
        gathers = node.name in ("varargs", "kwargs") if isinstance(node, nodes.Name) else not _is_constant(node)
        return node.ctx == "load" and gathers
    makes = isinstance(node, nodes.BinExpr | nodes.Concat | nodes.List | nodes.Dict)
    return makes and not isinstance(node, nodes.And | nodes.Or) and not _is_constant(node)


def _is_constant(node: nodes.Node) -> bool:
    if isinstance(node, nodes.List | nodes.Tuple):
        return len(node.items) < _ITEM and all(isinstance(item, nodes.Const) for item in node.items)
    return isinstance(node, nodes.Const)


def _through(name: str, node: nodes.Node, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno or 1)
