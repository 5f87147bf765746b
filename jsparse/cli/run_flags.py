"""The flags of `train`, `tune` and `prune`: which each verb has, which its first screen of help shows, and defaults."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import tyro

from jsparse.cli.flags import asks_for_help, given_flags
from jsparse.config.methods import METHODS, Full, MethodConfig, Window
from jsparse.config.model import GPTConfig
from jsparse.config.pruning import Pruning
from jsparse.config.recipes import AUTO, Verb, auto_by_default, recipe
from jsparse.config.settings import Setting, Settings, settings_of
from jsparse.runs.settings import KINDS, SETTINGS, with_file

HELP_ALL = "--help_all", "--help-all"
_FROM_THE_MODEL = "tokenizer", "dropout", "attention_dropout"


@dataclasses.dataclass(frozen=True)
class Command:
    """The command. In Python, `jsparse.plan` makes a dry run."""

    model: tyro.conf.Positional[str | None] = None
    """A hub name, a Hugging Face folder, a PEFT adapter, a run, an export or a delta."""
    density: float | None = None
    """The share of the weights in --sparse_layers that stays."""
    dry_run: bool = False
    """Only print the memory that the run would take, on cards that need not be there."""


@dataclasses.dataclass(frozen=True)
class Cluster:
    """Several hosts. Slurm, Open MPI and TPU pods are found without flags, but Open MPI 5 needs --coordinator."""

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    num_processes: int | None = None
    """The processes in the job."""
    process_id: int | None = None
    """This process's number, from 0."""


class _Help(NamedTuple):
    description: str
    first_screen: str
    """The settings that `--help` shows."""


_HELP: dict[Verb, _Help] = {
    "tune": _Help(
        """Fine-tune a pretrained model (SFT) on chats, completions or text, or by DPO on pairs:

        jsparse tune HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out run --export my_model

        A moving window of each matrix trains, so the result is an ordinary model with no adapter. The run chooses every
        setting that is auto, and says what it chose.""",
        "model data val_data out export epochs steps batch_size block_size learning_rate lora grad_accum remat resume "
        "overwrite dry_run",
    ),
    "train": _Help(
        """Train a language model from scratch:

        jsparse train --data my_books/ --out run

        With --init_from a pretrained model, the defaults are those of jsparse tune. With --init_from a run, they are
        that run's method and optimizer, and its --seed plus 1.""",
        "data tokenizer val_data out steps batch_size block_size n_layer n_head n_embd learning_rate optimizer method "
        "init_from resume overwrite",
    ),
    "prune": _Help(
        """Prune a model, and train it to recover:

        jsparse prune MODEL --density 0.5 --data my_books/ --out run

        A weight's score is its size times that of its input. In each row of a matrix the best weights stay, or with
        --weight_block the best blocks. Then all that is left trains with AdamW.""",
        "model density data val_data out export steps batch_size learning_rate weight_block sparse_layers resume "
        "overwrite",
    ),
}


def parse_settings(verb: Verb, words: Sequence[str]) -> Settings:
    """Return the settings that `words` give, over those of the TOML file, which may also describe the cluster."""
    settings, (description, first_screen) = settings_of_verb(verb), _HELP[verb]
    description = "\n".join(line.strip() for line in description.splitlines())
    only_first_screen = asks_for_help(words)
    if only_first_screen:
        description += f" --help_all shows all {len(settings)} settings."
        settings, words = {name: settings[name] for name in first_screen.split()}, ["--help"]
    elif any(word in HELP_ALL for word in words):
        words = ["--help"]
    shown = {name: format_default(value) for name, value in defaults_of_verb(verb).items() if value not in (None, ())}
    flags = given_flags(
        settings,
        words,
        prog=f"jsparse {verb}",
        description=description,
        shown_defaults=shown,
        grouped=not only_first_screen,
    )
    return with_file(flags, KINDS | {name: setting.kind for name, setting in settings_of(Cluster).items()})


def settings_of_verb(verb: Verb) -> dict[str, Setting]:
    """Return the settings that `verb` has flags for."""
    architecture = settings_of(GPTConfig).keys() - {"block_size", *_FROM_THE_MODEL}
    methods = {name for name, setting in SETTINGS.items() if setting.group is MethodConfig}
    without = {
        "train": {"model", "density"},
        "tune": {"density", *architecture, *settings_of(Pruning)},
        "prune": {"weight_density", "tensor_parallel", "shard_weights", "dry_run", *architecture, *methods},
    }[verb]
    settings = settings_of(Command) | SETTINGS | settings_of(Cluster)
    # A switch stays a switch on the command line, so `auto` is its default there and not a value.
    switches = {
        name: setting._replace(kind=bool) for name, setting in settings.items() if type(setting.default) is bool
    }
    return {name: setting for name, setting in (settings | switches).items() if name not in without}


def defaults_of_verb(verb: Verb) -> Settings:
    """Return the values that a run of `verb` really takes. Another method's settings have those of that method."""
    usual = Window if verb == "tune" else Full
    defaults = {name: setting.default for name, setting in settings_of_verb(verb).items() if name != "out"}
    for method in METHODS.values():
        defaults |= {name: value for name, value in recipe(verb, method).items() if name in method.setting_names()}
    defaults |= recipe(verb, usual)
    if verb == "train":
        return defaults | {"active_fraction": 1, "epochs": 1}
    return defaults | dict.fromkeys(auto_by_default(verb, usual), AUTO) | dict.fromkeys(_FROM_THE_MODEL, "the model's")


def format_default(value: Any) -> str:
    return {True: "on", False: "off"}[value] if isinstance(value, bool) else str(value)
