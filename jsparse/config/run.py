"""The settings of a whole run, and which of them may change when it is resumed."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jsparse.checks import check_range, check_size
from jsparse.config.data import DataConfig
from jsparse.config.methods import Full, MethodConfig
from jsparse.config.model import GPTConfig
from jsparse.config.pruning import Pruning
from jsparse.config.scoring import check_scoring
from jsparse.config.settings import Settings, flatten
from jsparse.config.training import Execution, Optimizer

_ALTERNATIVES = ({"steps": None, "epochs": None}, {"val_fraction": None, "val_data": ()})


@dataclasses.dataclass(frozen=True)
class Launch:
    """Where the run goes. These settings concern one call, and are not stored."""

    out: str = ""
    """The run's folder, for its settings, metrics, checkpoints and plots."""
    export: str | None = None
    """Also write the finished model to this Hugging Face folder."""
    config: str | None = None
    """A TOML file of these settings. Flags win over it."""
    resume: bool = False
    """Continue the run in --out with its stored settings, or start it if there is none."""
    overwrite: bool = False
    """Replace the run in --out, once the new one is ready for its first step."""

    def __post_init__(self) -> None:
        if self.resume and self.overwrite:
            raise ValueError("`resume` continues a run, and `overwrite` replaces it; leave one of them out")
        if self.export == "":
            raise ValueError("`export` is empty; give a folder for the model, or leave it out")


@dataclasses.dataclass(frozen=True)
class RunLength:
    """How long the run is."""

    steps: int | None = None
    """Optimizer steps in the whole run."""
    epochs: float | None = None
    """Passes over the data, in place of --steps. Without either it is one; auto is more for a small set."""
    batch_size: int = 8
    """Sequences in a step, over all devices and micro-batches."""

    def __post_init__(self) -> None:
        check_range(self, "steps", 1, 2**31)
        check_range(self, "batch_size", 1)
        check_size(self, "batch_size", 2**31 - 1)
        check_range(self, "epochs", 0, ends="()")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("`steps` and `epochs` both set the run's length; give one of them")

    def count_steps(self, steps_per_epoch: int) -> int:
        steps = self.steps or max(1, math.ceil(round((self.epochs or 1) * steps_per_epoch, 6)))
        if steps >= 2**31:
            raise ValueError(f"`epochs` {self.epochs} makes {steps:,} steps, and the limit is 2^31; give fewer")
        return steps


@dataclasses.dataclass(frozen=True)
class Initialisation:
    """Where the run starts."""

    seed: int = 42
    """For the weights, the order of the data, dropout and selection."""
    init_from: str | None = None
    """Weights to start from: a name on the Hugging Face hub, a folder of that format, a run, an export, a delta
    or a PEFT adapter."""
    base: str | None = None
    """Where the base is now, if it has moved: that of the delta or adapter in --init_from, or of a LoRA run."""
    grow_embeddings: bool = False
    """Give the model a row for each token that --tokenizer adds to its own. The new rows that the data uses train."""
    rehearsal: float = 0.0
    """The most rows of ordinary chats that are added for each row of a chat model's data, so that it keeps answering
    other questions as before. 0 adds none, which suits data that is meant to change all its answers."""

    def __post_init__(self) -> None:
        check_range(self, "rehearsal", 0, 1, ends="[]")
        if self.grow_embeddings and self.init_from is None:
            raise ValueError("`grow_embeddings` has no effect without `init_from`; add that, or drop it")
        if self.base is not None and self.init_from is None:
            raise ValueError("`base` has no effect without `init_from`; add that, or drop it")


@dataclasses.dataclass(frozen=True)
class Preference:
    """Preference tuning, which --objective chooses."""

    beta: float | None = None
    """With dpo or kto, the scale of the margin in the loss. A higher one keeps the model closer. Default: 0.1."""

    def __post_init__(self) -> None:
        check_range(self, "beta", 0, ends="()")


@dataclasses.dataclass(frozen=True)
class Reporting:
    """Logs and checkpoints. The last step is always logged, evaluated and saved."""

    log_interval: int = 10
    """Steps between lines of metrics.jsonl."""
    eval_interval: int = 500
    """Steps between measurements of the validation loss; 0 measures at the end only."""
    save_interval: int = 500
    """Steps between checkpoints. A new lowest validation loss is saved too; 0 saves at the end only."""
    keep_checkpoints: int = 3
    """The newest checkpoints that stay on disk, beside the best one. auto is 1 in a short run of a large model."""
    tensorboard: bool = False
    """Also write the metrics to OUT/tensorboard."""
    wandb: bool = False
    """Also send the settings and metrics to Weights & Biases. Its variables, such as WANDB_PROJECT, apply."""
    sample_prompt: str | None = None
    """Show what the model writes for this at each evaluation: an answer if the data are chats, else a continuation."""
    eval_generate: bool = False
    """At each evaluation, also let the model answer the validation records, and give the exact match."""
    answer_pattern: str | None = None
    """With --eval_generate, a regular expression that picks what is compared out of an answer and its reference."""
    max_new_tokens: int | None = None
    """With --eval_generate, the most tokens of an answer. Default: twice the longest reference, and at least 256."""
    eval_at_start: bool = False
    """Also measure the validation loss before the first step."""
    other_data: tuple[str, ...] = ()
    """Text or chats whose loss shows what a pretrained model forgets. Default: a small sample in the package."""
    patience: int | None = None
    """Stop early after this many evaluations in a row without a new lowest validation loss."""

    def __post_init__(self) -> None:
        check_range(self, "log_interval keep_checkpoints patience", 1)
        check_range(self, "eval_interval save_interval", 0)
        scoring = {"answer_pattern": self.answer_pattern, "max_new_tokens": self.max_new_tokens}
        check_scoring("eval_generate", self.eval_generate, **scoring)
        if self.patience and not self.eval_interval:
            raise ValueError("`patience` counts evaluations, and `eval_interval` 0 makes none; leave one of them out")


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """All that is saved with a run."""

    dataset: DataConfig = dataclasses.field(default_factory=DataConfig)
    length: RunLength = dataclasses.field(default_factory=RunLength)
    init: Initialisation = dataclasses.field(default_factory=Initialisation)
    model: GPTConfig = dataclasses.field(default_factory=GPTConfig)
    method: MethodConfig = dataclasses.field(default_factory=Full)
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    preference: Preference = dataclasses.field(default_factory=Preference)
    execution: Execution = dataclasses.field(default_factory=Execution)
    reporting: Reporting = dataclasses.field(default_factory=Reporting)
    pruning: Pruning = dataclasses.field(default_factory=Pruning)

    def __post_init__(self) -> None:
        self.pruning.check_beside(self.method, self.execution)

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
        if layer.get("eval_generate") is False:  # A resumed run can turn it off, and its options go with it.
            settings |= {"answer_pattern": None, "max_new_tokens": None}
        settings |= layer
    return settings
