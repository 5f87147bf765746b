"""From what a caller gives to the settings of a run. This needs no JAX."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jsparse.config.recipes import LEAST_RELATIVE_RATE, PRUNE, train_recipe, tune_recipe
from jsparse.config.run import RunConfig, layered
from jsparse.config.settings import Settings, flatten, kinds, typed, updated
from jsparse.config.training import MEMORY_OPTIONS
from jsparse.data.in_memory import as_paths
from jsparse.runs.settings_file import read_toml
from jsparse.store.folder import is_run, read_record, saved_steps
from jsparse.store.sources import ModelSource, open_source

_OF_THE_FOLDER = {"out": str, "resume": bool, "overwrite": bool}
KNOWN = {name: kind for name, kind in kinds(RunConfig).items() if name != "vocab_size"} | _OF_THE_FOLDER
"""What `train` takes, and its type."""

_DATA = "data", "val_data", "other_data"
_OF_A_RULE = "learning_rate warmup_ratio lr_min_ratio"
_OF_OUR_RULES = "weight_decay adam_beta1 adam_beta2 adam_eps bias_correction"
_OF_CHUNKS = "chunk_size anneal_steps policy budget sparse_dx optimizer_state"
_OF_TEXT = [
    *flatten(RunConfig().dataset),
    *flatten(RunConfig().model),
    *flatten(RunConfig().pruning),
    "init_from",
    "base",
    "grow_embeddings",
    "train_tokens",
    "sample_prompt",
    "other_data",
    "rehearsal",
    "float32_logits",
    "train_unlearnt_tokens",
    "dtype",
    "remat",
    "batch_size",
]


class Request(NamedTuple):
    config: RunConfig
    out: Path
    resume: bool
    objects: dict[str, Any]
    """`optimizer` and `policy`, where they are no names."""
    choose_fraction: bool
    """Whether `active_fraction` is only the most that may be taken."""
    choose_intervals: tuple[str, ...] = ()
    """Those that are fitted to the run's length."""
    show_record: bool = False
    """Whether to show one as the model will see it."""
    choose_rate: bool = False
    """Whether `learning_rate` is found on the model at hand."""
    choose_memory_options: tuple[str, ...] = ()
    """Those of `MEMORY_OPTIONS` that may be raised until the run fits."""
    choose_sharding: bool = False
    """Whether `shard_weights` may be turned on for that."""
    choose_length: bool = False
    """Whether a small set gets several epochs, and keeps all its records for them."""
    choose_block_size: bool = False
    """Whether `block_size` grows to hold the longest record."""
    given: frozenset[str] = frozenset()
    """The names of the settings that the caller gave for a new run."""
    source: ModelSource | None = None
    """The model of `init_from`. A run that resumes from a checkpoint does not open it, as it may be gone."""
    overwrite: bool = False


def with_file(given: Mapping[str, Any], known: Mapping[str, Any] = KNOWN) -> Settings:
    """`given` over the settings in the TOML file that it names as `config`."""
    rest = {name: value for name, value in given.items() if name != "config"}
    return rest if given.get("config") is None else layered(read_toml(Path(given["config"]).expanduser(), known), rest)


def resolve(
    given: Mapping[str, Any], *, tuning: bool, own_model: bool = False, pruning: bool = False, dry: bool = False
) -> Request:
    """What is given wins over the file, and that over the run that is resumed, or over the recipe and the source.

    `pruning` is `tuning` with the recipe of `prune`. A `dry` run needs no folder, no data and no tokenizer.
    """
    objects = {name: given[name] for name in ("optimizer", "policy") if not isinstance(given.get(name), str | None)}
    plain = {name: _plain(name, value) for name, value in given.items() if name not in (*objects, *_DATA)}
    settings = typed(plain, KNOWN | {"config": str | None})  # First, so that a slip does not use up an iterator.
    data = {
        name: as_paths(given[name], name) for name in _DATA if given.get(name) is not None and not (own_model or dry)
    }
    settings = with_file(settings | data)
    if own_model and given.get("other_data") is not None:
        settings["other_data"] = ()  # So that it is refused below.
    if not (settings.get("out") or dry):
        raise ValueError("`out` is missing; give a folder for the run")
    if "optimizer" in objects:
        idle = _OF_OUR_RULES if callable(objects["optimizer"]) else f"{_OF_A_RULE} {_OF_OUR_RULES}"
        _refuse(
            settings,
            idle.split(),
            "an optax rule as `optimizer`; set it there, as in optimizer=lambda rate: optax.lion(rate, b1=0.95)",
        )
    if own_model:
        _refuse(settings, _OF_TEXT, "your own model and batches; leave it out")
    out, resume = Path(settings.get("out", "")).expanduser(), settings.get("resume", False)
    overwrite = settings.get("overwrite", False)
    if resume and overwrite:
        raise ValueError("`resume` continues a run, and `overwrite` replaces it; leave one of them out")
    if resume and is_run(out):
        before = flatten(read_record(out).config) | {"allow_changed_data": False}  # It was given for one change.
        config = updated(RunConfig(), layered(before, settings))
        begins_anew = config.init.init_from is not None and not saved_steps(out)
        source = open_source(config.init.init_from or "", config.init.base) if begins_anew else None
        return Request(config, out, resume, objects, False, source=source)
    if pruning and settings.get("weight_density", 1) == 1:
        raise ValueError("`density` is missing; give the share of the weights that stays, such as 0.5")
    if tuning and not pruning and settings.get("weight_density", 1) < 1:
        raise ValueError("tune keeps a model's matrices dense; leave out `weight_density`, or use prune")
    source = None if settings.get("init_from") is None else open_source(settings["init_from"], settings.get("base"))
    if not tuning and source is not None and source.is_pretrained and settings.get("weight_density", 1) == 1:
        tuning, settings = True, _method_of_train(settings, objects) | settings
    defaults = dict(_defaults(settings, source, tuning=tuning, pruning=pruning, dry=dry))  # Recipes are shared.
    if "block_size" in settings:  # Then that is the length of a packed row.
        defaults.pop("pack_min_rows", None)
    if own_model:
        # Under `shard_map` its batch statistics would depend on the number of devices.
        defaults |= {"train_embeddings": not settings.get("lora"), "data_parallel": 1}
    if "optimizer" in objects and not callable(objects["optimizer"]):
        defaults |= {"relative_rate": False}
    config = updated(RunConfig(), layered(defaults, settings))
    if config.sparsity.lora or config.sparsity.method == "window":
        method = "`lora`" if config.sparsity.lora else "a window"
        _refuse(settings, ["warmup_steps"], f"{method}; the learning rate's warm-up is `warmup_ratio`")
        _refuse(settings, _OF_CHUNKS.split(), f"{method}; leave it out, or give `method` chunks and no `lora`")
        _refuse(settings, ["reselect_interval"] if config.sparsity.lora else [], "`lora`; leave it out")
    if config.pruning.prunes:
        _refuse(settings, ["warmup_steps"], "sparse weights; the learning rate's warm-up is `warmup_ratio`")
        _refuse(settings, _OF_CHUNKS.split(), "sparse weights; leave it out")
        _refuse(settings, ["reselect_interval"], "sparse weights; their pattern follows `prune_interval`")
        _refuse(settings, [] if config.init.init_from else ["calibration_rows"], "random weights; leave it out")
    _check_rate(config, settings)
    chooses = tuning and config.sparsity.method == "window" and "active_fraction" not in settings
    intervals = tuple(name for name in ("eval_interval", "save_interval") if tuning and name not in settings)
    rate = tuning and config.sparsity.relative_rate and "learning_rate" not in settings
    options = tuple(name for name in MEMORY_OPTIONS if tuning and name not in settings)
    divides = tuning and "shard_weights" not in settings and config.reporting.sample_prompt is None
    length = tuning and not pruning and config.length.steps is None and config.length.epochs is None
    grows = "block_size" not in settings
    choices = chooses, intervals, tuning, rate, options, divides, length, grows
    return Request(config, out, resume, objects, *choices, frozenset(settings), source, overwrite)


def _method_of_train(given: Settings, objects: Collection[str]) -> Settings:
    """In `train`, a setting of chunks asks for chunks, and an `active_fraction` of 1 for dense training."""
    named = {*given, *objects} & {*_OF_CHUNKS.split(), "warmup_steps"}
    return {"method": "chunks"} if named or given.get("active_fraction") == 1 else {}


def _check_rate(config: RunConfig, given: Settings) -> None:
    rate = given.get("learning_rate", LEAST_RELATIVE_RATE)
    if config.sparsity.relative_rate and rate < LEAST_RELATIVE_RATE and "relative_rate" not in given:
        raise ValueError(
            f"`learning_rate` {rate:g} would train almost nothing, as a window's rate is a share of each matrix's root "
            "mean square and is usually near 0.01; leave it out, and the run finds one for this model. To keep yours, "
            "say what it means: `relative_rate` for such a share, or turn that off for a plain rate"
        )


def _defaults(given: Settings, source: ModelSource | None, *, tuning: bool, pruning: bool, dry: bool) -> Settings:
    pretrained = source is not None and source.is_pretrained
    if tuning and not pruning and (rank := _lora_to_go_on(given, source)):
        return _defaults(given | {"lora": rank}, source, tuning=True, pruning=False, dry=dry) | {"lora": rank}
    recipe = PRUNE if pruning else tune_recipe(given) if tuning else train_recipe(given, pretrained=pretrained)
    if source is None or source.model is None:
        return recipe
    if source.record is not None:
        before = source.record.config
        inherited = flatten(before.sparsity) | flatten(before.optimizer)
        if not tuning and given.get("weight_density", 1) < 1:
            # The rates of a window or of adapters would not suit whole matrices.
            whole = before.sparsity.method == "chunks" and not before.sparsity.lora
            recipe = (flatten(before.optimizer) if whole else {}) | _pattern_of(before, given)
        elif not tuning and all(given.get(name, inherited[name]) == inherited[name] for name in ("method", "lora")):
            # A recipe that the run already followed must not undo its changes to it.
            same = before.sparsity.optimizer_state == "compact" or given.keys() & {"method", "lora"}
            recipe = inherited if same else inherited | recipe
            recipe = recipe | ({} if "weight_density" in given else _pattern_of(before, given))
        # With the same seed it would take the same batches and the same chunks again.
        recipe = {"eval_at_start": before.reporting.eval_at_start} | recipe | {"seed": before.init.seed + 1}
    tokenizer = {} if dry else {"tokenizer": source.tokenizer_name(given.get("tokenizer"))}
    return recipe | flatten(source.model) | _usual_rows(source) | tokenizer


def _usual_rows(source: ModelSource) -> Settings:
    """The rows of a run that grew them for a few long records are no default for the next run."""
    usual = source.record and source.record.config.dataset.short_block_size
    return {"block_size": usual, "max_positions": source.described_model().positions} if usual else {}


def _lora_to_go_on(given: Settings, source: ModelSource | None) -> int | None:
    """The rank of the LoRA run that is tuned further, unless the `given` settings say what trains."""
    if source is None or source.record is None or given.keys() & {"lora", "method", "active_fraction"}:
        return None
    return source.record.config.sparsity.lora


def _pattern_of(before: RunConfig, given: Settings) -> Settings:
    """What a run takes over from the sparse one that it begins from. A schedule goes with its own settings."""
    settings = flatten(before.pruning)
    if given.get("weight_schedule", settings["weight_schedule"]) == settings["weight_schedule"]:
        return settings
    return {name: settings[name] for name in ("weight_density", "weight_block", "sparse_layers")}


def _plain(name: str, value: Any) -> Any:
    """A path, a NumPy number or a type as the flags spell it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if name == "dtype" and isinstance(value, type | np.dtype):
        return np.dtype(value).name
    return value.item() if isinstance(value, np.generic) else value


def _refuse(settings: Settings, names: Collection[str], beside: str) -> None:
    for name in names:
        if name in settings:
            raise ValueError(f"`{name}` has no effect with {beside}")
