"""Write the files that are made from the dataclasses of settings: `docs/settings.md` and `config/keywords.py`."""

import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from jsparse.cli.run_flags import Command, defaults_of_verb, format_default, settings_of_verb
from jsparse.config.recipes import Verb
from jsparse.config.settings import help_texts
from jsparse.runs.settings import SETTINGS

ROOT = Path(__file__).parents[1]

_PAGE = """# Settings

These are the settings of `jsparse tune`, `train` and `prune`, as `make interface` writes them from the code. Each is a
flag, a keyword in Python and a key of a TOML file. A switch is turned off as in `--no_pack`. The run chooses a setting
that is `auto`, says what it chose, and stores it. The default stands in brackets; where there are two, they are those
of `tune` and of `train`. The other commands explain their flags with `--help`.
"""
_MODULE = '''"""The settings as typed keywords, for editors and type checkers. `make interface` writes this file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

FilePath = str | os.PathLike[str]
'''
_PATHS = "export", "config", "init_from", "base", "tokenizer", "chat_template"
_PYTHON_TYPES = {
    **dict.fromkeys(("val_data", "other_data", "optimizer", "policy", "dtype"), "Any"),
    "columns": "Mapping[str, str] | Sequence[str]",
}
"""The settings that take more from Python than from a flag."""


def settings_page() -> str:
    settings = settings_of_verb("tune") | settings_of_verb("train")
    lines = [_PAGE]
    for group in dict.fromkeys(setting.group for setting in settings.values()):
        heading, *introduction = re.split(r"\.\s+|\.$", group.__doc__ or "", maxsplit=1)
        lines += [f"## {heading}\n", *(f"{text}\n" for text in introduction if text)]
        for name, setting in settings.items():
            if setting.group is group and (group is not Command or name == "dry_run"):
                meaning = re.sub(r"--\w+|<\|\w+\|>", r"`\g<0>`", help_texts(group)[name])
                lines.append(f"- **`{name}`**{_defaults(name)}: {meaning}")
        lines.append("")
    return "\n".join(lines)


def keywords_module() -> str:
    of_tune = settings_of_verb("tune").keys()
    names = [name for name in SETTINGS if name not in ("data", "out")]  # The verbs name those two themselves.
    tune = ["class TuneSettings(TypedDict, total=False):", *_keywords([n for n in names if n in of_tune])]
    train = ["class TrainSettings(TuneSettings, total=False):", *_keywords([n for n in names if n not in of_tune])]
    return "\n".join([_MODULE, "", *tune, "", "", *train, ""])


def generated_files() -> dict[Path, str]:
    return {ROOT / "docs/settings.md": settings_page(), ROOT / "jsparse/config/keywords.py": keywords_module()}


def _defaults(name: str) -> str:
    verbs: list[Verb] = ["tune", "train"]
    values = [defaults_of_verb(verb).get(name) for verb in verbs if name in settings_of_verb(verb)]
    shown = ["none" if value in (None, ()) else format_default(value) for value in values]
    return "" if set(shown) == {"none"} else f" ({'; '.join(dict.fromkeys(shown))})"


def _keywords(names: list[str]) -> Iterator[str]:
    for name in names:
        kind = _PYTHON_TYPES.get(name, _annotation(SETTINGS[name].kind))
        yield f"    {name}: {kind.replace('str', 'FilePath') if name in _PATHS else kind}"


def _annotation(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return " | ".join(sorted(map(_annotation, arguments), key=lambda text: text == "None"))
    if origin is Literal:
        return f"Literal{list(arguments)}".replace("'", '"')
    if origin is tuple:
        return f"Sequence[{_annotation(arguments[0])}]"
    return "None" if kind is type(None) else kind.__name__


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
