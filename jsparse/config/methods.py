"""The four methods, which say what trains. Each has settings of its own, and a file in `training/methods/`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from jsparse.checks import check_choices, check_range, check_size

HELD_STEPS = 50
"""The steps for which a window or a selection of chunks stays, unless `reselect_interval` says otherwise."""
ALL_LINEAR = "all-linear"
"""PEFT's name for all of LoRA's targets."""
DENSE_FROM = 0.999
"""At this `active_fraction` or above, every chunk is active."""
TUNING_LEARNING_RATE = 2e-4
"""The absolute learning rate at which Adam fine-tunes a model's own matrices."""
COMPACT_RECIPE: dict[str, Any] = {
    "optimizer_state": "compact",
    "active_fraction": 0.25,
    "policy": "importance",
    "budget": "weights",
    "warmup_steps": 0,
    "anneal_steps": 0,
}
"""The defaults that go with compact state. It has no dense warm-up, which would need state for every chunk."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodConfig:
    """What trains."""

    name: ClassVar[str]
    """The value of the setting `method`."""
    title: ClassVar[str]
    """How a message names the method."""
    tuning_recipe: ClassVar[Mapping[str, Any]] = {"learning_rate": TUNING_LEARNING_RATE}
    """The method's own defaults for a pretrained model."""
    freezes_matrices: ClassVar[bool] = False
    """Whether the blocks' matrices have no float32 master weights, so that they can be held in fewer bits."""

    train_embeddings: bool = False
    """With a window, LoRA or compact state, train the embeddings and the head too; with the first two, the norms."""
    train_unlearnt_tokens: bool = False
    """Where the embeddings are frozen, still train the rows of the data's added tokens that the base never learnt."""
    train_tokens: tuple[int, ...] = ()
    """The ids whose rows train where the embeddings are frozen, in place of those that the run would find."""

    @property
    def freezes_embeddings(self) -> bool:
        return self.freezes_matrices and not self.train_embeddings

    @property
    def tuned_tokens(self) -> tuple[int, ...]:
        """The ids whose rows train although their tables are frozen, in ascending order."""
        return tuple(sorted(set(self.train_tokens))) if self.freezes_embeddings else ()

    @classmethod
    def setting_names(cls) -> set[str]:
        return {field.name for field in dataclasses.fields(cls)}


@dataclasses.dataclass(frozen=True)
class Full(MethodConfig):
    """All weights train."""

    name, title = "full", "dense training"


@dataclasses.dataclass(frozen=True)
class LoRA(MethodConfig):
    """The matrices are frozen, and low-rank adapters train."""

    name, title, freezes_matrices = "lora", "LoRA", True
    tuning_recipe: ClassVar = {"learning_rate": 1e-3, "input_scaling": True}

    lora: int
    """Train LoRA adapters of this rank, and freeze the matrices."""
    lora_alpha: float | None = None
    """An adapter's product is multiplied by this over the rank. Default: the rank."""
    lora_targets: tuple[str, ...] = ()
    """The layers that get adapters in each block, as PEFT names them, such as q_proj v_proj. Default: all of them."""

    @property
    def scale(self) -> float:
        return 1.0 if self.lora_alpha is None else self.lora_alpha / self.lora

    def __post_init__(self) -> None:
        check_range(self, "lora_alpha", 0, 2**32, ends="(]")
        check_range(self, "lora", 1)
        check_size(self, "lora", 2**24)


@dataclasses.dataclass(frozen=True)
class Window(MethodConfig):
    """A moving window of each matrix's input columns trains."""

    name, title, freezes_matrices = "window", "a window", True
    tuning_recipe: ClassVar = {
        "optimizer": "muon",
        "input_scaling": True,
        "relative_rate": True,
        "learning_rate": 0.01,
        "adam_beta1": 0.8,  # The momentum is short because it restarts at every move.
        "lr_min_ratio": 0.25,  # The learning rate ends high, so that the last columns learn too.
    }

    active_fraction: float = 0.25
    """The window's share of the columns; auto is a quarter to a tenth as the model widens, or what fits."""
    reselect_interval: int | None = None
    """The window moves after this many steps: by default 50, or fewer if the run would not reach all columns."""
    relative_rate: bool = False
    """With a window, --learning_rate is a share of each matrix's root mean square, and not an absolute one."""

    def __post_init__(self) -> None:
        _check_share_and_interval(self)


@dataclasses.dataclass(frozen=True)
class Chunks(MethodConfig):
    """The chunks of rows that a policy picks train."""

    name, title = "chunks", "chunk-sparse training"
    tuning_recipe: ClassVar = COMPACT_RECIPE | {"learning_rate": TUNING_LEARNING_RATE}

    active_fraction: float = 0.1
    """With chunks, it is the share that trains after annealing."""
    chunk_size: int = 64
    """The output rows in a chunk."""
    warmup_steps: int = 50
    """Dense steps at the start, which give every chunk a score. The learning rate's warm-up is --warmup_ratio."""
    anneal_steps: int = 200
    """The steps in which the chunks' active share falls from 1 to --active_fraction."""
    policy: str = "predicted_magnitude"
    """How chunks are chosen: predicted_magnitude, importance, random or oracle_current."""
    budget: Literal["chunks", "weights"] = "chunks"
    """Whether --active_fraction counts chunks or their weights."""
    sparse_dx: bool = False
    """Take dX from the active chunks only, which is faster and no longer the true gradient."""
    reselect_interval: int | None = None
    """Chunks are chosen anew every 50 steps with the importance policy or compact state, and else at every step."""
    optimizer_state: Literal["full", "compact"] = "full"
    """compact keeps float32 weights and moments for the active chunks only."""

    def __post_init__(self) -> None:
        check_choices(self)
        _check_share_and_interval(self)
        check_range(self, "chunk_size", 1)
        check_range(self, "warmup_steps anneal_steps", 0)
        check_size(self, "warmup_steps chunk_size", 2**31 - 1)
        check_size(self, "anneal_steps", 2**24)

    @property
    def freezes_embeddings(self) -> bool:
        return self.optimizer_state == "compact" and not self.train_embeddings


METHODS: dict[str, type[MethodConfig]] = {method.name: method for method in (Full, LoRA, Window, Chunks)}


def method_asked_for(settings: Mapping[str, Any], default: type[MethodConfig]) -> type[MethodConfig]:
    """Return the method that flat `settings` name or imply."""
    named = settings.get("method")
    if settings.get("lora") is not None:
        if named not in (None, LoRA.name):
            raise ValueError(f"`lora` and `method` {named} are two methods; give one of them")
        return LoRA
    if named is not None:
        return METHODS[named]
    is_sparse = "active_fraction" in settings or settings.get("optimizer_state") == "compact"
    return Chunks if default is Full and is_sparse else default


def updated_method(config: MethodConfig, settings: Mapping[str, Any]) -> MethodConfig:
    """Return `config` with the flat `settings` that concern it, as another method if they ask for one."""
    method = method_asked_for(settings, type(config))
    kept = config.setting_names() if method is type(config) else MethodConfig.setting_names()
    values = {name: getattr(config, name) for name in kept}
    values |= {name: settings[name] for name in method.setting_names() if name in settings}
    if method is LoRA and values.get("lora") is None:
        raise ValueError("`method` lora needs a rank; give one, such as `lora` 64")
    result = method(**values)
    if isinstance(result, Chunks) and result.active_fraction >= DENSE_FROM:
        return Full(**{name: values[name] for name in Full.setting_names()})
    return result


def _check_share_and_interval(config: Window | Chunks) -> None:
    check_range(config, "active_fraction", 0, 1, ends="(]")
    check_range(config, "reselect_interval", 1)
    check_size(config, "reselect_interval", 2**31 - 1)
