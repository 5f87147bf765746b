"""Flags from dataclasses, which tyro parses."""

import dataclasses
import inspect
import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args

import tyro

from jsparse.config.settings import Setting, Settings, flatten, help_texts, settings_of, suggestion, updated

Options = TypeVar("Options")

Step = Annotated[
    int | Literal["best", "last"] | None,
    tyro.conf.arg(
        help="A run's checkpoint: its step, best for the lowest validation loss, or last. "
        "Default: the best of a run that has ended, and else the last."
    ),
]


def parse(options: type[Options], argv: Sequence[str], *, prog: str, default: Options | None = None) -> Options:
    """Fill the dataclass `options` from flags, over the values of `default` if that is given."""
    given = given_flags(settings_of(options), argv, prog=prog, description=inspect.getdoc(options))
    return options(**given) if default is None else updated(default, given)


def given_flags(
    settings: Mapping[str, Setting],
    argv: Sequence[str],
    *,
    prog: str,
    description: str | None,
    shown_defaults: Mapping[str, str] | None = None,
    grouped: bool = True,
) -> Settings:
    """Return the `settings` that `argv` gives, unchecked. `--n-layer` means `--n_layer`.

    The help shows `shown_defaults` in place of the settings' own, and if `grouped` a section for each dataclass.
    """
    fields: list[Any] = []  # tyro gets copies without checks, whose errors it would word in its own way.
    for group, members in itertools.groupby(settings.items(), key=lambda item: item[1].group):
        described: list[Any] = [_field(name, setting, (shown_defaults or {}).get(name)) for name, setting in members]
        if grouped and fields:
            section = dataclasses.make_dataclass("Section", described, namespace={"__doc__": group.__doc__})
            described = [(group.__name__.removesuffix("Config").lower() + "_settings", section)]
        fields += described
    flags: type[Any] = dataclasses.make_dataclass("Flags", fields, kw_only=True)
    parsed, unknown = tyro.cli(
        flags,
        args=argv,
        prog=prog,
        description=description,
        use_underscores=True,
        return_unknown_args=True,
        config=(tyro.conf.OmitArgPrefixes, *([tyro.conf.DisallowNone] if asks_for_help(argv) else [])),
    )
    if unknown:
        word = next((word for word in unknown if word.startswith("--")), unknown[0])
        advice = next((suggestion(name, settings, "--") for name in _flag_names([word])), None)
        raise ValueError(f"{word!r:.80} is not an argument of this command; {advice or '--help lists the flags'}")
    values, named = flatten(parsed), _flag_names(argv)
    for name, value in values.items():
        if isinstance(value, tuple) and named.count(name) > 1:
            raise ValueError(f"--{name} is given twice, and only the last would count; list all its values after one")
    return {
        name: value
        for name, value in values.items()
        if name in named or f"no_{name}" in named or value != settings[name].default  # The last finds a positional.
    }


def asks_for_help(argv: Sequence[str]) -> bool:
    return "--help" in argv or "-h" in argv


def fields_for(config: type[Options], options: Any, **others: Any) -> Options:
    """Build `config` from the fields of `options` that have its fields' names."""
    names = [field.name for field in dataclasses.fields(config)]  # type: ignore[arg-type]
    return config(**{name: getattr(options, name) for name in names if hasattr(options, name)} | others)


def _field(name: str, setting: Setting, shown_default: str | None) -> tuple[str, Any, Any]:
    hint = "" if setting.default in (None, (), "") else None  # With `None`, tyro shows the default itself.
    metavar = "VALUE ..." if setting.kind == tuple[str, ...] else None
    if tyro.conf.Positional in get_args(setting.kind):
        metavar = name.upper()
    flag = tyro.conf.arg(
        help=help_texts(setting.group).get(name) or None,
        help_behavior_hint=hint if shown_default is None else f"(default: {shown_default})",
        metavar=metavar,
    )
    return name, Annotated[setting.kind, flag], dataclasses.field(default=setting.default)


def _flag_names(argv: Sequence[str]) -> list[str]:
    return [word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")]
