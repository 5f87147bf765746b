"""From what a caller gives to the settings of a run, with the names of those that are left to its plan.

The caller's settings win over a TOML file's. Those win over the run that is resumed, or else over the source's and the
recipe's. This needs no JAX.
"""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from jsparse.config.methods import (
    COMPACT_RECIPE,
    METHODS,
    TUNING_LEARNING_RATE,
    Chunks,
    Full,
    LoRA,
    MethodConfig,
    Window,
    method_asked_for,
)
from jsparse.config.recipes import AUTO, LEAST_RELATIVE_RATE, PLANNED, PREFERENCE_RATE, Verb, auto_by_default, recipe
from jsparse.config.run import Launch, RunConfig, layered
from jsparse.config.settings import Setting, Settings, flatten, settings_of, typed, updated
from jsparse.data.in_memory import as_paths, entries_as_paths
from jsparse.runs.settings_file import read_toml
from jsparse.store.folder import is_run, read_record, saved_steps
from jsparse.store.model_source import ModelSource
from jsparse.store.sources import open_source

SETTINGS: dict[str, Setting] = {
    name: setting._replace(kind=setting.kind | Literal["auto"]) if name in PLANNED else setting
    for name, setting in (settings_of(Launch) | settings_of(RunConfig)).items()
    if name != "vocab_size"
}
"""All that `train` takes."""
KINDS = {name: setting.kind for name, setting in SETTINGS.items()}

_DATA = "data", "val_data", "other_data"
_OF_THE_SCHEDULE = "learning_rate", "warmup_ratio", "lr_min_ratio"
_OF_OUR_OPTIMIZERS = "weight_decay", "adam_beta1", "adam_beta2", "adam_eps", "bias_correction"
_OF_A_LANGUAGE_MODEL = (
    *(name for part in (RunConfig().dataset, RunConfig().model, RunConfig().pruning) for name in flatten(part)),
    *("init_from", "base", "grow_embeddings", "train_tokens", "train_unlearnt_tokens", "rehearsal", "beta"),
    *("eval_generate", "answer_pattern", "max_new_tokens"),
    *("sample_prompt", "other_data", "dtype", "float32_logits", "batch_size", "export"),
    *("remat", "tile_mlp", "offload_activations", "offload", "offload_optimizer"),
)


class Request(NamedTuple):
    """A run as the caller has asked for it."""

    config: RunConfig
    """The settings in `auto` have only provisional values here."""
    out: Path
    resume: bool
    overwrite: bool
    objects: dict[str, Any]
    """`optimizer` and `policy`, where the caller gave objects and not names, and the `loss` of a language model."""
    auto: frozenset[str] = frozenset()
    """The settings whose values the plan chooses. A run that is resumed has none."""
    given: frozenset[str] = frozenset()
    """The settings that the caller gave for a new run."""
    source: ModelSource | None = None
    """The model of `init_from`. A run that resumes from a checkpoint does not open it, as it may be gone."""
    verb: Verb = "train"
    """Whose recipe a new run follows. That of `train` on a pretrained model is `tune`."""
    export: Path | None = None


def with_file(given: Mapping[str, Any], kinds: Mapping[str, Any] = KINDS) -> Settings:
    """Return `given` over the settings in the TOML file that it names as `config`."""
    rest = {name: value for name, value in given.items() if name != "config"}
    if given.get("config") is None:
        return rest
    of_a_file = {name: kind for name, kind in kinds.items() if name != "config"}
    return layered(read_toml(Path(given["config"]).expanduser(), of_a_file), rest)


def resolve(arguments: Mapping[str, Any], verb: Verb, *, own_model: bool = False, dry: bool = False) -> Request:
    """Check the `arguments` of `verb`, and add the defaults. A `dry` run needs no folder, no data and no tokenizer."""
    objects = {n: arguments[n] for n in ("optimizer", "policy", "loss") if not isinstance(arguments.get(n), str | None)}
    settings = _typed_settings(arguments, objects, reads_data=not (own_model or dry))
    asked_auto = {name for name in PLANNED if settings.get(name) == AUTO}
    given = {name: value for name, value in settings.items() if name not in asked_auto}
    launch = updated(Launch(), given)
    if not (launch.out or dry):
        raise ValueError("`out` is missing; give a folder for the run")
    if "optimizer" in objects:
        unused = _OF_OUR_OPTIMIZERS if callable(objects["optimizer"]) else _OF_THE_SCHEDULE + _OF_OUR_OPTIMIZERS
        advice = "set it there, as in optimizer=lambda learning_rate: optax.lion(learning_rate, b1=0.95)"
        _refuse(given, unused, f"an optax optimizer as `optimizer`; {advice}")
    if own_model:
        named = [*given, "other_data"] if arguments.get("other_data") is not None else given
        _refuse(named, _OF_A_LANGUAGE_MODEL, "your own model and batches; leave it out")
    request = Request(RunConfig(), Path(launch.out).expanduser(), launch.resume, launch.overwrite, objects)
    if launch.export is not None:
        request = request._replace(export=Path(launch.export).expanduser())
    if request.resume and is_run(request.out):
        return _resumed(request, given)

    given |= _objective_of_loss(given, has_loss="loss" in objects)
    _check_density(verb, given)
    source = None if given.get("init_from") is None else open_source(given["init_from"], given.get("base"))
    verb, method = _verb_and_method(verb, given | objects, source)
    _refuse_other_methods(given | objects, method)
    defaults = _defaults(verb, method, given, source)
    if source is not None and source.model is not None and not dry:
        defaults["tokenizer"] = source.tokenizer_name(given.get("tokenizer"))
    if own_model:  # Under `shard_map` its batch statistics would depend on the number of devices.
        defaults |= {"train_embeddings": method is not LoRA, "data_parallel": 1}
    if "optimizer" in objects and not callable(objects["optimizer"]):
        defaults["relative_rate"] = False
    config = updated(RunConfig(), layered(defaults, given))
    if config.pruning.prunes and source is None:
        _refuse(given, ["calibration_rows"], "random weights; leave it out")
    # Only the data says whether it holds preferences, so a language model's job checks this again.
    check_learning_rate(config, given, 1 if own_model else PREFERENCE_RATE)
    auto = _auto(config, auto_by_default(verb, method) - given.keys(), asked_auto)
    return request._replace(config=config, auto=auto, given=frozenset(given), source=source, verb=verb)


def _typed_settings(arguments: Mapping[str, Any], objects: Collection[str], *, reads_data: bool) -> Settings:
    """Return the arguments that are plain settings, over those of the TOML file."""
    plain = {name: _plain(name, value) for name, value in arguments.items() if name not in (*objects, *_DATA)}
    settings = typed(plain, KINDS)  # This comes first, so that a slip does not use up an iterator of records.
    if reads_data:
        paths_in = entries_as_paths if settings.get("data_weights") else as_paths
        settings |= {name: paths_in(arguments[name], name) for name in _DATA if arguments.get(name) is not None}
    return with_file(settings)


def _plain(name: str, value: Any) -> Any:
    """Return a path, a NumPy number or a type as the flags spell it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "dtype" and isinstance(value, type | np.dtype):
        return np.dtype(value).name
    return value.item() if isinstance(value, np.generic) else value


def _resumed(request: Request, given: Settings) -> Request:
    stored = read_record(request.out).config
    method = method_asked_for(given, type(stored.method))
    _refuse_other_methods(given, method)
    # `allow_changed_data` was given for one change of the data.
    config = updated(stored, layered({"method": method.name, "allow_changed_data": False}, given))
    if config.init.init_from is None or saved_steps(request.out):
        return request._replace(config=config)
    return request._replace(config=config, source=open_source(config.init.init_from, config.init.base))


def _objective_of_loss(given: Settings, *, has_loss: bool) -> Settings:
    """Return the objective that a `loss` stands for."""
    objective = given.get("objective", "auto")
    if objective == "custom" and not has_loss:
        raise ValueError("`objective` custom needs a function; give it as `loss` to jsparse.tune, in Python")
    if has_loss and objective not in ("auto", "custom"):
        raise ValueError(f"`loss` and `objective` {objective} are two objectives; give one of them")
    return {"objective": "custom"} if has_loss else {}


def _check_density(verb: Verb, given: Settings) -> None:
    if verb == "prune" and not _prunes(given):
        raise ValueError("`density` is missing; give the share of the weights that stays, such as 0.5")
    if verb == "tune" and _prunes(given):
        raise ValueError("tune keeps a model's matrices dense; leave out `weight_density`, or use prune")


def _prunes(given: Settings) -> bool:
    return given.get("weight_density", 1) < 1


def _verb_and_method(verb: Verb, given: Settings, source: ModelSource | None) -> tuple[Verb, type[MethodConfig]]:
    """Return whose recipe applies, and the method that is given, or else that suits the verb and the source."""
    before = None if source is None or source.record is None else type(source.record.config.method)
    before = LoRA if source is not None and source.lora_rank else before
    if before is LoRA and "lora" in given:  # The caller gives a rank, or `None` for no adapters.
        before = None
    tuning = LoRA if before is LoRA and "active_fraction" not in given else Window
    default: type[MethodConfig]
    if _prunes(given):
        default = Full
    elif verb == "tune":
        default = tuning
    elif source is not None and source.is_pretrained:
        of_chunks_alone = Chunks.setting_names() - Window.setting_names()
        verb, default = (
            "tune",
            Chunks if given.keys() & of_chunks_alone or given.get("active_fraction") == 1 else tuning,
        )
    else:
        default = before or Full
    return verb, method_asked_for(given, default)


def _refuse_other_methods(given: Settings, method: type[MethodConfig]) -> None:
    """Refuse a setting that only another method has, unless it is off."""
    for other in METHODS.values():
        for name in sorted(other.setting_names() - method.setting_names()):
            if given.get(name) in (None, ()) or given[name] is False:
                continue
            advice = "leave it out" if _prunes(given) else f"leave it out, or train with `method` {other.name}"
            if other is LoRA:
                advice = "leave it out, or give `lora` a rank, such as 16"
            if name == "warmup_steps":
                advice = "the learning rate's warm-up is `warmup_ratio`"
            raise ValueError(f"`{name}` has no effect with {method.title}; {advice}")


def _defaults(verb: Verb, method: type[MethodConfig], given: Settings, source: ModelSource | None) -> Settings:
    """Return the recipe, with what the `given` settings imply and what the source brings."""
    defaults = recipe(verb, method)
    if verb == "train":
        if method.freezes_matrices:  # Random embeddings must not stay as they are.
            defaults["train_embeddings"] = source is None
        if given.get("optimizer_state") == "compact":
            defaults |= COMPACT_RECIPE
        if source is not None and source.is_pretrained:
            defaults["learning_rate"] = TUNING_LEARNING_RATE
    elif method is Window and given.get("relative_rate") is False:
        defaults["learning_rate"] = TUNING_LEARNING_RATE  # As an absolute one, the window's would wreck the model.
    if "block_size" in given:  # Then that is the length of a packed row.
        defaults.pop("pack_min_rows", None)
    if source is None or source.model is None:
        return defaults
    defaults |= flatten(source.model)
    if method is LoRA and source.lora_rank:
        defaults["lora"] = source.lora_rank
    return defaults if source.record is None else _after_run(source.record.config, verb, defaults, given)


def _after_run(before: RunConfig, verb: Verb, defaults: Settings, given: Settings) -> Settings:
    """Return `defaults` with what a run takes over from the run that it begins from."""
    method = METHODS[defaults["method"]]
    is_same_method = isinstance(before.method, method) and given.get("lora") in (
        None,
        flatten(before.method).get("lora"),
    )
    # The learning rate of a window or of adapters would not suit whole matrices.
    both_train_matrices = not (method.freezes_matrices or before.method.freezes_matrices)
    inherited: Settings = {}
    if verb == "train" and (is_same_method or both_train_matrices):
        inherited = flatten(before.optimizer)
        inherited |= flatten(before.method) if is_same_method else {}
        if given.get("optimizer_state") == "compact" and inherited.get("optimizer_state") != "compact":
            inherited |= COMPACT_RECIPE
    elif verb == "tune" and isinstance(before.method, LoRA) and method is LoRA:
        inherited = {name: getattr(before.method, name) for name in ("lora", "lora_alpha", "lora_targets")}
    if verb == "train" and (_prunes(given) or (inherited and "weight_density" not in given)):
        inherited |= _sparse_pattern(before, given)
    if before.dataset.short_block_size:  # Rows that grew for a few long records are no default for the next run.
        inherited |= {"block_size": before.dataset.short_block_size, "max_positions": before.model.positions}
    # With the same seed it would take the same batches and the same chunks again.
    return {"eval_at_start": before.reporting.eval_at_start, **defaults, **inherited, "seed": before.init.seed + 1}


def _sparse_pattern(before: RunConfig, given: Settings) -> Settings:
    """Return the settings of a run's sparse weights. Those of its schedule go only with that schedule."""
    settings = flatten(before.pruning)
    if given.get("weight_schedule", settings["weight_schedule"]) == settings["weight_schedule"]:
        return settings
    return {name: settings[name] for name in ("weight_density", "weight_block", "sparse_layers")}


def _has_relative_rate(config: RunConfig) -> bool:
    return isinstance(config.method, Window) and config.method.relative_rate


def check_learning_rate(config: RunConfig, given: Collection[str], factor: float = 1) -> None:
    """Refuse a relative learning rate that was likely meant as absolute. The usual ones are multiplied by `factor`."""
    learning_rate = config.optimizer.learning_rate
    is_ambiguous = _has_relative_rate(config) and "learning_rate" in given and "relative_rate" not in given
    if is_ambiguous and learning_rate < round(factor * LEAST_RELATIVE_RATE, 9):
        raise ValueError(
            f"`learning_rate` {learning_rate:g} would train almost nothing, as a window's is a share of each matrix's "
            "root mean square and is usually near 0.01, or 0.001 for preferences; leave it out, and the run finds one "
            "for this model. To keep yours, say what it means: `relative_rate` for such a share, or turn that off for "
            "an absolute one"
        )


def _auto(config: RunConfig, by_default: set[str], asked: set[str]) -> frozenset[str]:
    """Return the settings that the plan is to choose, and refuse an `asked` one that it cannot."""
    generates = config.reporting.sample_prompt is not None or config.reporting.eval_generate
    needs = {
        "active_fraction": None if isinstance(config.method, Window) else "a window",
        "learning_rate": None if _has_relative_rate(config) else "a window with `relative_rate`",
        "epochs": None if config.length.steps is None else "a run without `steps`",
    }
    if generates:
        needs |= dict.fromkeys(("shard_weights", "offload"), "a run without `sample_prompt` or `eval_generate`")
    for name in sorted(asked):
        if needs.get(name):
            raise ValueError(f"`{name}` auto needs {needs[name]}; give a value, or leave it out")
    return frozenset(name for name in by_default | asked if not needs.get(name))


def _refuse(given: Collection[str], names: Collection[str], beside: str) -> None:
    for name in names:
        if name in given:
            raise ValueError(f"`{name}` has no effect with {beside}")
