"""`jsparse tune`."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated

import tyro

from jsparse import api
from jsparse.cli import train
from jsparse.cli.flags import given_flags
from jsparse.config.pruning import Pruning
from jsparse.config.recipes import TUNE_WINDOW
from jsparse.config.run import RunConfig
from jsparse.config.settings import Settings, kinds, updated

_HIDDEN = train.OF_THE_SOURCE | kinds(Pruning).keys()


@dataclasses.dataclass(frozen=True)
class Options(train.Options):
    """Fine-tune a model: jsparse tune HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out run

    Muon trains a window of each matrix's columns, which moves until all have trained. Unless --active_fraction is
    given, the window is a quarter of a narrow model and a tenth of a wide one, or less to fit the devices. Leave out
    --learning_rate, which is a share of each matrix's root mean square: the run finds it from a trial step. --lora
    RANK trains LoRA in the window's place, by default with Adam at a plain rate of 1e-3. The model brings the defaults
    of --tokenizer, --block_size and --dropout.
    --chunk_size, --warmup_steps, --anneal_steps, --policy, --budget, --sparse_dx and --optimizer_state go with --method
    chunks only, which has the defaults of jsparse train --init_from. --eval_interval and --save_interval are fitted to
    the run's length, so that it has a best step.
    """

    run: RunConfig = dataclasses.field(default_factory=lambda: updated(RunConfig(), TUNE_WINDOW))
    model: Annotated[tyro.conf.Positional[str | None], tyro.conf.arg(metavar="MODEL")] = None
    """A hub name, a Hugging Face folder, a run, an export or a delta; the same as --init_from. --resume needs none."""


def parse_options(words: Sequence[str], *, prog: str) -> Settings:
    return train.given_settings(given_flags(Options(), words, prog=prog, hidden=_HIDDEN))


def run(settings: Settings) -> None:
    train.launch(api.tune, settings, "jsparse tune")
