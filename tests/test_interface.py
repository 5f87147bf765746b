"""The public names and flags, held against `interface.txt`. Run this file to write that anew: `make interface`."""

import contextlib
import dataclasses
import importlib
import inspect
import io
import re
import typing
from pathlib import Path

from flax import nnx

import jsparse
from jsparse.cli import main, megatron, shakespeare
from jsparse.config.settings import flatten, kinds

PINNED = Path(__file__).with_name("interface.txt")
API = Path(__file__).parents[1] / "docs" / "api.md"


def spelt(value):
    """The same in every version of Python and JAX, which annotations and the `repr` of a function are not."""
    if callable(value):
        return getattr(value, "__name__", "a function")
    return repr(str(value) if isinstance(value, Path) else value)


def signature_lines(name, function):
    """One for each parameter, with its place if it has one, so that adding a parameter changes no other line."""
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    for place, parameter in enumerate(parameters, 1):
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        text += "" if parameter.default is parameter.empty else f"={spelt(parameter.default)}"
        yield f"{name}({'keyword' if parameter.kind >= parameter.KEYWORD_ONLY else f'{place:02}'}: {text})"


def name_lines():
    """Of a class, only what the API page shows: the members that it names, and the constructor if it calls that."""
    page = API.read_text()
    for name in jsparse.__all__:
        public = getattr(jsparse, name)
        if not inspect.isclass(public):
            yield from signature_lines(name, public)
            continue
        yield from signature_lines(name, public.__init__) if f"`{name}(" in page else [name]
        for member in re.findall(rf"`{name}\.(\w+)`", page) + ["__call__"] * issubclass(public, nnx.Module):
            value = None if member in inspect.get_annotations(public) else getattr(public, member)
            yield from signature_lines(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return [choice for inner in typing.get_args(kind) for choice in choices(inner)]


def flag_lines(prog, options, run):
    with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.suppress(SystemExit):
        run([*prog.split()[1:], "--help"])
    offered = set(re.findall(r"--(\w+)", shown.getvalue()))
    fields = dataclasses.fields(options)
    required = [f.name for f in fields if f.default is f.default_factory is dataclasses.MISSING]
    defaults = {f.name: f.default for f in fields} if required else flatten(options())
    yield " ".join([prog, *(f"--{name} VALUE" if name in offered else "ARGUMENT" for name in required)])
    for name, kind in kinds(options).items():
        if name in offered and name not in required:
            yield f"{prog} --{name}, by default {spelt(defaults[name])}"
            yield from (f"{prog} --{name} {choice}" for choice in choices(kind))


def interface():
    lines = set(name_lines())
    for verb, (module, _) in main.VERBS.items():
        options = importlib.import_module(f"jsparse.cli.{module}").Options
        lines.update(flag_lines(f"jsparse {verb}", options, main.main))
    for script in (shakespeare, megatron):
        lines.update(flag_lines(script.PROG, script.Options, script.main))
    return lines


def test_the_public_names_and_flags_are_those_that_were_promised():
    pinned, now = set(PINNED.read_text().splitlines()), interface()
    assert not pinned - now, "programs rely on these; bring them back:\n" + "\n".join(sorted(pinned - now))
    assert not now - pinned, "new; promise them with `make interface`:\n" + "\n".join(sorted(now - pinned))


def test_the_api_page_has_one_row_for_each_public_name():
    assert sorted(re.findall(r"^\| `(\w+)", API.read_text(), re.MULTILINE)) == jsparse.__all__


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(interface())))
