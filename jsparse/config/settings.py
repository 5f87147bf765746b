"""Nested dataclasses as one flat mapping of settings, which is how flags, keywords, TOML files and runs spell them."""

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from jsparse.config.methods import METHODS, MethodConfig, updated_method

Config = TypeVar("Config")
Settings = dict[str, Any]

_TYPE_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}
_METHOD_HELP = "What trains: all weights, LoRA's adapters, a moving window of columns, or chunks of rows."
_NAMES_ELSEWHERE = {
    "init_from": "model model_name model_name_or_path base_model",
    "data": "dataset dataset_name train_dataset train_file data_files",
    "val_data": "eval_dataset validation_file",
    "text_field": "dataset_text_field",
    "chat_template": "chat_template_path",
    "out": "output_dir output",
    "resume": "resume_from_checkpoint",
    "overwrite": "overwrite_output_dir",
    "learning_rate": "lr",
    "epochs": "num_train_epochs num_epochs",
    "steps": "max_steps",
    "block_size": "max_length max_seq_length max_seq_len seq_len",
    "batch_size": "per_device_train_batch_size train_batch_size",
    "grad_accum": "gradient_accumulation_steps",
    "remat": "gradient_checkpointing",
    "shard_weights": "fsdp",
    "pack": "packing",
    "lora": "lora_r lora_rank r rank use_peft peft_config",
    "lora_alpha": "alpha",
    "lora_targets": "target_modules lora_target_modules",
    "optimizer": "optim",
    "adam_eps": "adam_epsilon",
    "grad_clip": "max_grad_norm",
    "dtype": "bf16 fp16 torch_dtype",
    "log_interval": "logging_steps",
    "eval_interval": "eval_steps eval_strategy",
    "save_interval": "save_steps save_strategy",
    "keep_checkpoints": "save_total_limit",
    "patience": "early_stopping_patience",
    "wandb": "report_to",
}
"""For each of these settings, its names in TRL, Transformers and PEFT."""
_OTHER_MEANINGS = {
    "batch_size": " It counts the rows of a whole step, over all devices and micro-batches.",
    "grad_accum": " It cuts a batch into micro-batches, and does not make the batch larger.",
}


class Setting(NamedTuple):
    """One field of a dataclass of settings."""

    kind: Any
    default: Any
    """It is `dataclasses.MISSING` for a setting that must be given."""
    group: type
    """The dataclass that holds the setting."""


def flatten(config: Any) -> Settings:
    """Return every setting of `config` by name."""
    flat: Settings = {"method": config.name} if isinstance(config, MethodConfig) else {}
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        flat |= flatten(value) if dataclasses.is_dataclass(value) else {field.name: value}
    return flat


def updated(config: Config, settings: Mapping[str, Any]) -> Config:
    """Return `config` with those of `settings` that it has. All change at once, so only the result is checked."""
    changes: Settings = {}
    for field in dataclasses.fields(config):  # type: ignore[arg-type]
        value = getattr(config, field.name)
        if isinstance(value, MethodConfig):
            changes[field.name] = updated_method(value, settings)
        elif dataclasses.is_dataclass(value):
            changes[field.name] = updated(value, settings)
        elif field.name in settings:
            changes[field.name] = settings[field.name]
    return dataclasses.replace(config, **changes)  # type: ignore[type-var]


def settings_of(config: type) -> dict[str, Setting]:
    """Return the settings of a dataclass and of those inside it. Where it holds a method, all methods' count."""
    found: dict[str, Setting] = {}
    hints = typing.get_type_hints(config, include_extras=True)
    for field in dataclasses.fields(config):
        kind = hints[field.name]
        if kind is MethodConfig:
            found |= dict(_settings_of_methods())
        elif dataclasses.is_dataclass(kind):
            found |= settings_of(kind)  # type: ignore[arg-type]
        else:
            found[field.name] = Setting(kind, field.default, config)
    return found


def kinds(config: type) -> dict[str, Any]:
    """Return the type of every setting of a dataclass."""
    return {name: setting.kind for name, setting in settings_of(config).items()}


@functools.cache
def help_texts(group: type) -> dict[str, str]:
    """Return the docstrings of a dataclass's fields. Those of a setting that several methods have are joined."""
    from docstring_parser import parse_from_object

    def own_texts(cls: type) -> dict[str, str]:
        return {field.arg_name: " ".join((field.description or "").split()) for field in parse_from_object(cls).params}

    texts: dict[str, str] = {}
    for cls in filter(dataclasses.is_dataclass, reversed(group.__mro__)):
        texts |= own_texts(cls)
    if group is MethodConfig:
        texts["method"] = _METHOD_HELP
        for method in METHODS.values():
            texts |= {name: f"{texts.get(name, '')} {text}".strip() for name, text in own_texts(method).items()}
    return texts


def suggestion(name: str, known: Collection[str], prefix: str = "") -> str | None:
    """Return a question that offers the `known` setting which was likely meant by `name`, if there is one."""
    meant = [ours for ours, theirs in _NAMES_ELSEWHERE.items() if name in theirs.split() and ours in known]
    if meant:
        return f"did you mean {prefix}{meant[0]}?{_OTHER_MEANINGS.get(meant[0], '')}"
    close = difflib.get_close_matches(name.lower(), known, 1, cutoff=0.75)
    return f"did you mean {prefix}{close[0]}?" if close else None


def typed(values: Mapping[str, Any], known: Mapping[str, Any], file: Path | None = None) -> Settings:
    """Convert values from a call, or from a TOML or JSON `file`, to settings of the `known` types."""
    settings, where = {}, "" if file is None else f"{file}: "
    for name, value in values.items():
        if name not in known:
            advice = suggestion(name, known) or "jsparse train --help_all lists them"
            raise ValueError(f"{where}{name!r:.80} is not a setting; {advice}")
        try:
            settings[name] = _convert(value, known[name])
        except TypeError as wanted:
            subject = name if file else f"`{name}`"
            raise ValueError(f"{where}{subject} is {value!r:.80}; give {wanted}") from None
    return settings


def _settings_of_methods() -> Iterator[tuple[str, Setting]]:
    yield "method", Setting(Literal[tuple(METHODS)], next(iter(METHODS)), MethodConfig)
    for method in METHODS.values():
        for name, (kind, default, _) in settings_of(method).items():
            if default is dataclasses.MISSING:  # The other methods do without it.
                kind, default = kind | None, None
            yield name, Setting(kind, default, MethodConfig)


def _convert(value: Any, kind: Any) -> Any:
    """Convert `value` to `kind`, or raise a `TypeError` whose text says what is wanted."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        is_none = value is None and type(None) in arguments
        is_auto = isinstance(value, str) and Literal[value] in arguments
        return value if is_none or is_auto else _convert(value, arguments[0])
    if origin is tuple:
        if isinstance(value, Mapping):
            value = [f"{key}={item}" for key, item in value.items()]
        return tuple(_convert(item, arguments[0]) for item in (value if isinstance(value, list | tuple) else [value]))
    if origin is Literal:
        if value not in arguments:
            raise TypeError(f"one of {', '.join(arguments)}")
        return value
    if type(value) is kind or (type(value) is int and kind is float and abs(value) < 1e308):
        return kind(value)
    if kind is int and type(value) is float and value.is_integer():  # People write steps = 1e4.
        return int(value)
    raise TypeError(_TYPE_WORDS[kind])
