"""`jsparse bench quality`."""

import dataclasses
import functools
import json
import math
import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np
from rich.console import Console
from rich.table import Table

import jsparse
from jsparse.bench.quality import Comparison, Outcome, parse_recipe, plot_quality
from jsparse.bench.shapes import SHAPES
from jsparse.bench.sources import gather_sources
from jsparse.checks import check_range
from jsparse.cli.spelling import note
from jsparse.implementations import ImplementationOrAuto

FROM_SCRATCH = ("full", "full,optimizer=muon", "window,optimizer=muon")
TUNING = ("window", "lora=16", "lora=64", "lora=64,optimizer=muon")
_PASSED_ON = "warmup_ratio", "device", "batch_size", "block_size", "other_data", "precision", "implementation"


@dataclasses.dataclass(frozen=True)
class Options:
    """Run jsparse train or tune with each recipe, for the same time or steps on one device, and compare the losses."""

    recipes: tuple[str, ...] = ()
    """Each is settings of jsparse train or tune, such as lora=64,optimizer=muon. A bare word is the method, as in
    window,active_fraction=0.1. Default: a few."""
    seconds: float = 20.0
    """The training time for each recipe, learning rate and seed."""
    steps: int | None = None
    """Give each recipe this many steps, in place of --seconds."""
    rates: tuple[float, ...] = ()
    """Peak learning rates to try. Beyond the best of several, the search goes on by factors of 2. Without these, or
    if it names a learning_rate, a recipe begins with its own and its double."""
    seeds: int = 1
    """Runs at each recipe's best learning rate."""
    shape: Literal["tiny", "shakespeare", "bytes", "medium", "gpt2", "wide"] = "medium"
    """The model and batch that train from scratch. The vocabulary is the tokenizer's."""
    data: tuple[str, ...] = ()
    """The text to train on from scratch. Default: the Python files of the installed packages."""
    tokenizer: str = "gpt2"
    """The tokenizer for training from scratch, as in jsparse train."""
    model: str | None = None
    """Compare the recipes in fine-tuning this model."""
    tune: bool = False
    """Pretrain densely on --data, and compare the recipes in fine-tuning that model."""
    tune_data: tuple[str, ...] = ()
    """The data to fine-tune on. Default: the C and C++ files of the installed packages."""
    pretrain_seconds: float = 60.0
    """The time of pretraining, with --tune."""
    pretrain_rate: float = 5e-4
    """The peak learning rate of pretraining."""
    warmup_ratio: float = 0.2
    """Share of each run in which the learning rate rises. A rise of only a few steps harms dense training most."""
    batch_size: int | None = None
    """Rows in a batch. Default: the shape's, or with --model that of jsparse tune."""
    block_size: int | None = None
    """Tokens in a row. Default: the shape's, or with --model that of jsparse tune."""
    other_data: tuple[str, ...] = ()
    """Other text, whose loss before and after shows what a model forgets."""
    precision: Literal["auto", "bf16", "fp8", "int8"] = "bf16"
    """The precision of the forward and dX matmuls, in every run that is compared."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""
    plot: Path | None = None
    """A PNG file for the losses against seconds."""
    json: bool = False
    """Print one JSON object instead of the table."""

    def __post_init__(self) -> None:
        check_range(self, "seconds pretrain_seconds pretrain_rate", 0, ends="()")
        check_range(self, "seeds steps batch_size block_size", 1)
        if not all(0 < rate < math.inf for rate in self.rates):
            raise ValueError("--rates must be numbers above 0")
        if self.tune_data and not self.tunes:
            raise ValueError("--tune_data has no effect without --tune or --model; add one, or drop it")
        if self.model and (self.tune or self.data):
            raise ValueError("--model is pretrained already; leave out --tune and --data, and give --tune_data")

    @property
    def tunes(self) -> bool:
        return self.tune or self.model is not None


def run(options: Options) -> None:
    recipes = {text: parse_recipe(text) for text in options.recipes or (TUNING if options.tunes else FROM_SCRATCH)}

    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.cli.gpu_memory import take_free_memory
    from jsparse.parallel.mesh import find_devices

    take_free_memory()
    title = f"{options.model or options.shape}, {find_devices(options.device)[0].device_kind}"
    keep_compiled_steps()
    with tempfile.TemporaryDirectory() as folder:
        comparison = _comparison(options, Path(folder))
        outcomes = {name: comparison.run(name, recipes[name], options.rates, options.seeds) for name in recipes}

    if options.json:
        results = {name: _described(outcome) for name, outcome in outcomes.items()}
        budget = {"seconds": options.seconds} if options.steps is None else {"steps": options.steps}
        print(json.dumps({"workload": title, **budget, "tune": options.tunes, "results": results}))
    else:
        Console().print(_table(outcomes, title))
    if options.plot is not None:
        plot_quality(outcomes, options.plot.expanduser(), title)


def _comparison(options: Options, folder: Path) -> Comparison:
    """`folder` takes the gathered text and the pretrained base."""
    given = {name: getattr(options, name) for name in _PASSED_ON}
    shared: dict[str, Any] = {name: value for name, value in given.items() if value not in (None, ())}
    shared["data_parallel"] = 1
    base: str | Path | None = options.model
    if base is None:
        shape = SHAPES[options.shape]
        sizes = {name: getattr(shape.model, name) for name in ("n_layer", "n_head", "n_embd", "block_size", "dropout")}
        shared = {"batch_size": shape.batch_size} | shared
        data = options.data or gather_sources("python", folder / "python.jsonl")
        train = functools.partial(jsparse.train, data=data, tokenizer=options.tokenizer, **sizes | shared)
        if not options.tune:
            return Comparison(train, options.seconds, options.steps, note)
        pretraining, settings = (
            Comparison(train, options.pretrain_seconds, None, note),
            {"learning_rate": options.pretrain_rate},
        )
        base = folder / "base"
        if pretraining.trial(settings, pretraining.count_steps(settings), seed=0, out=base).losses[-1] is None:
            raise ValueError("pretraining has diverged; give a lower --pretrain_rate")
    data = options.tune_data or gather_sources("c++", folder / "c++.jsonl", varied=options.model is not None)
    return Comparison(functools.partial(jsparse.tune, base, data=data, **shared), options.seconds, options.steps, note)


def _described(outcome: Outcome) -> dict[str, Any]:
    return {
        "loss": outcome.loss if math.isfinite(outcome.loss) else None,
        "learning_rate": outcome.best[0].learning_rate,
        **{name: getattr(outcome, name) for name in ("seconds", "steps", "bracketed")},
        "trials": [trial._asdict() for trial in outcome.sweep + outcome.repeats],
    }


def _table(outcomes: dict[str, Outcome], title: str) -> Table:
    caption = "* the lowest or highest that was tried, so a better one may lie beyond"
    columns = "Recipe", "Loss", "Seeds' range", "Learning rate", "Steps", "Seconds", "Other text"
    table = Table(*columns, title=title, caption=caption)
    table.columns[0].overflow = "fold"
    for name, outcome in outcomes.items():
        best, change = outcome.best, ""
        if all(trial.other_losses for trial in best):
            ends = np.array([(trial.other_losses[0], trial.other_losses[-1]) for trial in best], float)
            change = "{:.3f} to {:.3f}".format(*ends.mean(axis=0))
        losses = [trial.loss for trial in best]
        table.add_row(
            name.replace(",", "\n"),
            f"{outcome.loss:.3f}",
            f"{max(losses) - min(losses):.3f}" if len(best) > 1 else "",
            f"{best[0].learning_rate:g}{'' if outcome.bracketed else ' *'}",
            f"{outcome.steps:,}",
            f"{outcome.seconds:.1f}",
            change,
        )
    return table
