"""The public names and flags, which `interface.txt` lists. Run this file to write that anew: `make interface`."""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest
from flax import nnx

import jsparse
from jsparse.cli import main
from jsparse.cli.run_flags import defaults_of_verb, settings_of_verb
from jsparse.config.settings import settings_of
from scripts import megatron_mlp, train_shakespeare
from scripts.write_reference import generated_files

LISTED = Path(__file__).with_name("interface.txt")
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
    parameters = [p for p in parameters if p.default is not ...]  # Those are settings, which are listed as flags.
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
            is_field = any(member in inspect.get_annotations(owner) for owner in public.__mro__)
            value = None if is_field else getattr(public, member)
            yield from signature_lines(f"{name}.{member}", value) if callable(value) else [f"{name}.{member}"]


def choices(kind):
    if typing.get_origin(kind) is typing.Literal:
        return typing.get_args(kind)
    return [choice for inner in typing.get_args(kind) for choice in choices(inner)]


def flag_lines(prog, settings, defaults):
    required = [name for name, setting in settings.items() if setting.default is dataclasses.MISSING]
    yield " ".join([prog, *(name.upper() for name in required)])
    for name, setting in settings.items():
        if name not in required:
            yield f"{prog} --{name}, by default {spelt(defaults.get(name, setting.default))}"
            yield from (f"{prog} --{name} {choice}" for choice in choices(setting.kind))


def interface():
    lines = set(name_lines())
    for verb, (module, _) in main.VERBS.items():
        if module == "train":
            lines.update(flag_lines(f"jsparse {verb}", settings_of_verb(verb), defaults_of_verb(verb)))
        else:
            options = importlib.import_module(f"jsparse.cli.{module}").Options
            lines.update(flag_lines(f"jsparse {verb}", settings_of(options), {}))
    for script in (train_shakespeare, megatron_mlp):
        lines.update(flag_lines(script.PROG, settings_of(script.Options), {}))
    return lines


def test_the_list_of_public_names_and_flags_is_current():
    """So a change of the interface shows in the diff, where a removal needs its step in CHANGELOG.md."""
    listed, now = set(LISTED.read_text().splitlines()), interface()
    changes = [f"- {line}" for line in sorted(listed - now)] + [f"+ {line}" for line in sorted(now - listed)]
    assert not changes, "record these with `make interface`:\n" + "\n".join(changes)


def test_the_reference_of_settings_and_the_typed_keywords_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "write them anew with `make interface`"


@pytest.mark.parametrize("verb", ["train", "tune", "prune"])
def test_a_notebook_finds_every_flag_of_a_verb_among_its_keywords(verb):
    of_the_command_alone = {"dry_run", "coordinator", "num_processes", "process_id"}
    keywords = inspect.signature(getattr(jsparse, verb)).parameters
    assert settings_of_verb(verb).keys() - keywords.keys() <= of_the_command_alone


def test_the_api_page_has_one_row_for_each_public_name():
    assert sorted(re.findall(r"^\| `(\w+)", API.read_text(), re.MULTILINE)) == jsparse.__all__


if __name__ == "__main__":
    LISTED.write_text("".join(f"{line}\n" for line in sorted(interface())))
