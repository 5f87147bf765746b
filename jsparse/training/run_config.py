"""The settings of a whole run, and which of them may change when it is resumed."""

import dataclasses
import glob
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from jsparse.checks import check_range
from jsparse.data.config import DataConfig
from jsparse.formats.hub_files import is_hub_name
from jsparse.models.config import GPTConfig
from jsparse.training.config import Execution, Optimizer, Sparsity
from jsparse.training.settings import Settings, flatten, updated

_ALTERNATIVES = ({"steps": None, "epochs": None}, {"val_fraction": None, "val_data": ()})


@dataclasses.dataclass(frozen=True)
class Course:
    """Where the run starts, and how long it is."""

    steps: int | None = None
    """Updates in the whole run."""
    epochs: float | None = None
    """Passes over the data, in place of --steps. Without either, the run is one pass."""
    batch_size: int = 8
    """Sequences in a step, over all devices and micro-batches."""
    seed: int = 42
    """For the weights, the order of the data, dropout and selection."""
    init_from: str | None = None
    """Weights to start from: a name on the Hugging Face hub, a folder of that format, a run, an export or a delta."""
    base: str | None = None
    """Where the base of the delta in --init_from is now, if it has moved."""

    def __post_init__(self) -> None:
        check_range(self, "steps", 1, 2**31)
        check_range(self, "batch_size", 1)
        check_range(self, "epochs", 0, ends="()")
        if self.base is not None and self.init_from is None:
            raise ValueError("--base has no effect without a delta in --init_from; add that, or drop it")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("--steps and --epochs both set the run's length; give one of them")

    def length(self, steps_per_epoch: int) -> int:
        steps = self.steps or max(1, math.ceil(round((self.epochs or 1) * steps_per_epoch, 6)))
        if steps >= 2**31:
            raise ValueError(f"--epochs {self.epochs} makes {steps:,} steps, and the limit is 2^31; give fewer")
        return steps


@dataclasses.dataclass(frozen=True)
class Reporting:
    """Logs and checkpoints. The last step is always logged, evaluated and saved."""

    log_interval: int = 10
    """Steps between lines of metrics.jsonl."""
    eval_interval: int = 500
    """Steps between measurements of the validation loss; 0 measures at the end only."""
    save_interval: int = 500
    """Steps between checkpoints; 0 saves at the end only."""
    keep_checkpoints: int = 3
    """The newest checkpoints that stay on disk."""
    tensorboard: bool = False
    """Also write the metrics to OUT/tensorboard."""

    def __post_init__(self) -> None:
        check_range(self, "log_interval keep_checkpoints", 1)
        check_range(self, "eval_interval save_interval", 0)


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """All that is saved with a run."""

    dataset: DataConfig = dataclasses.field(default_factory=DataConfig)
    course: Course = dataclasses.field(default_factory=Course)
    model: GPTConfig = dataclasses.field(default_factory=GPTConfig)
    sparsity: Sparsity = dataclasses.field(default_factory=lambda: Sparsity(active_fraction=1.0))
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    execution: Execution = dataclasses.field(default_factory=Execution)
    reporting: Reporting = dataclasses.field(default_factory=Reporting)

    @property
    def fixed(self) -> Settings:
        """What a resumed run must keep. The data is judged by its tokens instead, so its files may move."""
        free = {*flatten(self.dataset), *flatten(self.execution), *flatten(self.reporting), "vocab_size", "base"}
        return {name: value for name, value in flatten(self).items() if name not in free}


def layered(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win, also where two settings are alternatives: `--steps` replaces a file's `epochs`."""
    settings: Settings = {}
    for layer in layers:
        for unset in _ALTERNATIVES:
            settings |= unset if unset.keys() & layer.keys() else {}
        settings |= layer
    return settings


def anchored(config: RunConfig) -> RunConfig:
    """`config` with absolute paths, so that the run resumes from any working folder."""

    def absolute(patterns: Iterable[str]) -> tuple[str, ...]:
        here, names = str(Path.cwd()), [p if os.path.lexists(p) else os.path.expanduser(p) for p in patterns]  # noqa: PTH111
        return tuple(str(Path(here if os.path.lexists(name) else glob.escape(here), name)) for name in names)

    dataset, course = config.dataset, config.course
    origins = {name: anchored_origin(value) for name in ("init_from", "base") if (value := getattr(course, name))}
    template = dataset.chat_template and str(Path(dataset.chat_template).expanduser().absolute())
    files = {"data": absolute(dataset.data), "val_data": absolute(dataset.val_data), "chat_template": template}
    return updated(config, files | origins)


def anchored_origin(origin: str) -> str:
    return origin if is_hub_name(origin) else str(Path(origin).expanduser().resolve())


def differences(now: Mapping[str, Any], before: Mapping[str, Any]) -> str:
    """The settings of `now` that `before` has otherwise, in words; empty if there is none."""

    def spell(value: Any) -> str:
        return "unset" if value in (None, ()) else " ".join(value) if isinstance(value, tuple) else str(value)

    def meaning(name: str, value: Any) -> Any:
        # Once the folder `models/base` is deleted, its spelling passes for a hub name.
        return Path(value).resolve() if name == "init_from" and value else value

    changed = [name for name in now if meaning(name, now[name]) != meaning(name, before[name])]
    return ", ".join(f"--{name} {spell(now[name])} (it was {spell(before[name])})" for name in changed)
