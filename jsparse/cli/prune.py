"""`jsparse prune`."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import tyro

from jsparse import api
from jsparse.cli import train
from jsparse.cli.flags import given_flags
from jsparse.config.recipes import PRUNE
from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, kinds, updated
from jsparse.config.training import Sparsity

_HIDDEN = (
    train.OF_THE_SOURCE | kinds(Sparsity).keys() | {"weight_density", "tensor_parallel", "shard_weights", "dry_run"}
)


@dataclasses.dataclass(frozen=True)
class Options(train.Options):
    """Prune a model and train it to recover: jsparse prune MODEL --density 0.5 --data my_books/ --out run

    A weight's score is its size times that of its input on the first --calibration_rows of the data. In each row of a
    matrix the best weights stay, or with --weight_block the best blocks. Then all that is left trains with AdamW.
    """

    run: RunConfig = dataclasses.field(default_factory=lambda: updated(RunConfig(), PRUNE | {"weight_density": 0.5}))
    model: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="MODEL")] = None
    """A hub name, a Hugging Face folder, a run, an export or a delta; the same as --init_from. --resume needs none."""
    density: float | None = None
    """Share of the weights in --sparse_layers that stays. Required, unless the run is resumed."""


def parse_options(words: Sequence[str], *, prog: str) -> Settings:
    return train.given_settings(given_flags(Options(), words, prog=prog, hidden=_HIDDEN))


def run(settings: Settings) -> None:
    train.launch(api.prune, settings, "jsparse prune")
