"""`jsparse bench quality`."""

import dataclasses
import functools
import json
import math
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from rich.console import Console
from rich.table import Table

from jsparse.bench.shapes import SHAPES, Shape
from jsparse.bench.sources import gather_sources
from jsparse.checks import check_range
from jsparse.cli.flags import fields_for
from jsparse.cli.spelling import note
from jsparse.config.data import DataConfig, SourceConfig
from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import Records, TextRows
from jsparse.data.dataset import Dataset, load_dataset, load_examples
from jsparse.implementations import ImplementationOrAuto

if TYPE_CHECKING:
    from jsparse.bench.quality import Comparison, Outcome

FROM_SCRATCH = ("dense", "active_fraction=0.5", "active_fraction=0.25", "active_fraction=0.25,dense_share=0.6")
TUNING = ("dense", "lora=16", "lora=64", "active_fraction=0.25", "active_fraction=0.25,train_embeddings=true")
PRETRAINED = ("window", "lora=16", "lora=64", "lora=64,optimizer=muon")


@dataclasses.dataclass(frozen=True)
class Options:
    """Train each recipe for the same wall time, or the same steps, on one device, and compare the held-out losses."""

    shape: Literal["tiny", "shakespeare", "bytes", "medium", "gpt2", "wide"] = "medium"
    """The model and batch. The vocabulary is the tokenizer's."""
    seconds: float = 20.0
    """Of training, for each recipe, rate and seed."""
    recipes: tuple[str, ...] = ()
    """dense, window, lora=RANK or none of them for chunks, with settings: window,active_fraction=0.1 or
    lora=64,optimizer=muon or active_fraction=0.25,chunk_size=16,dense_share=0.5. Sparse weights are
    weight_density=0.25,weight_block=128, and mlp_share=0.25 is dense with MLPs of as many weights. Default: a few."""
    rates: tuple[float, ...] = (1e-3, 2e-3)
    """Peak learning rates, tried for each recipe. Beyond the best of several, the search goes on by factors of 2.
    A recipe with a learning_rate of its own, as all have with --model, begins with that and its double."""
    warmup_ratio: float = 0.2
    """Share of each run in which the rate rises. A rise of only a few steps harms dense training most."""
    seeds: int = 1
    """Runs at each recipe's best rate."""
    finalists: int | None = None
    """Give the further seeds only to the baselines and to this many of the best sparse recipes. Default: to all."""
    data: tuple[str, ...] = ()
    """The text to train on. Default: the Python files of the installed packages."""
    tokenizer: str = "gpt2"
    """As in jsparse train."""
    tune: bool = False
    """Pretrain densely on --data, and compare the recipes in fine-tuning that model."""
    tune_data: tuple[str, ...] = ()
    """The text to fine-tune on. Default: the C and C++ files of the installed packages."""
    pretrain_seconds: float = 60.0
    """Of pretraining, with --tune."""
    pretrain_rate: float = Optimizer.learning_rate
    """The peak learning rate of pretraining."""
    val_tokens: int = 200_000
    """Tokens held out from the end of the text, but at most a tenth of it."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    plot: Path | None = None
    """A PNG file for the losses against seconds."""
    json: bool = False
    """Print one JSON object instead of the table."""
    model: str | None = None
    """Fine-tune this model, as jsparse tune does, on --tune_data, which may then be instructions or chats."""
    steps: int | None = None
    """Give each recipe this many steps, in place of --seconds."""
    batch_size: int | None = None
    """Rows in a batch. Default: the shape's."""
    block_size: int | None = None
    """Tokens in a row. Default: the shape's."""
    other_data: tuple[str, ...] = ()
    """Other text, whose loss before and after shows what a model forgets."""
    precision: Literal["auto", "bf16", "fp8"] = "bf16"
    """Of the forward and dX products, in every run that is compared."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""

    def __post_init__(self) -> None:
        check_range(self, "seconds pretrain_seconds pretrain_rate", 0, ends="()")
        check_range(self, "seeds finalists val_tokens steps batch_size block_size", 1)
        check_range(self, "warmup_ratio", 0, 1, ends="[]")
        if not self.rates or not all(0 < rate < math.inf for rate in self.rates):
            raise ValueError("--rates must be one or more numbers above 0")
        if self.tune_data and not (self.tune or self.model):
            raise ValueError("--tune_data has no effect without --tune or --model; add one, or drop it")
        if self.model and (self.tune or self.data):
            raise ValueError("--model is pretrained already; leave out --tune and --data, and give --tune_data")


def run(options: Options) -> None:
    from jsparse.bench.quality_plot import plot_quality
    from jsparse.bench.recipes import parse_recipe
    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.parallel.mesh import find_devices

    pretrained = options.model is not None
    words = options.recipes or (PRETRAINED if pretrained else TUNING if options.tune else FROM_SCRATCH)
    parse = functools.partial(parse_recipe, tuning=options.tune or pretrained, pretrained=pretrained)
    for word in words:  # A slip is named before any data is read.
        parse(word)
    title = f"{options.model or options.shape}, {find_devices(options.device)[0].device_kind}"
    keep_compiled_steps()
    comparison = _comparison(options)
    recipes = {word: parse(word) for word in words}
    outcomes = comparison.run(recipes, options.rates, options.seeds, options.finalists)

    if options.json:
        results = {name: _described(outcome) for name, outcome in outcomes.items()}
        budget = {"seconds": options.seconds} if options.steps is None else {"steps": options.steps}
        print(json.dumps({"workload": title, **budget, "tune": options.tune or pretrained, "results": results}))
    else:
        Console().print(_table(outcomes, title))
    if options.plot is not None:
        plot_quality(outcomes, options.plot.expanduser(), title)


def _comparison(options: Options) -> "Comparison":
    from jsparse.bench.quality import Comparison
    from jsparse.runs.settings import resolve
    from jsparse.store.sources import open_source

    shape, execution = SHAPES[options.shape], fields_for(Execution, options, data_parallel=1)
    length, base = options.block_size or shape.model.block_size, None
    if options.model is None:
        data = _dataset(options, options.data, "python", options.tokenizer, length)
        model = dataclasses.replace(shape.model, vocab_size=data.vocab_size, block_size=length)
    else:
        config = resolve({"init_from": options.model, "out": "."}, tuning=True).config
        data = _dataset(options, options.tune_data, "c++", config.dataset.tokenizer, length)
        source = open_source(options.model)
        model = source.fitted(config.model, data.tokenizer)
        if length > model.block_size:
            raise ValueError(f"--block_size {length} is more than the {model.block_size} of {options.model}; lower it")
        base = dict(source.weights(model, note))
    other = load_examples(SourceConfig(options.other_data), length, data.tokenizer)[0] if options.other_data else None
    shape = Shape(model, options.batch_size or shape.batch_size, length)
    comparison = Comparison(
        shape, execution, data, options.seconds, note, base, options.warmup_ratio, options.steps, other
    )
    if not options.tune:
        return comparison
    tuning = _dataset(options, options.tune_data, "c++", options.tokenizer, length)
    pretraining = dataclasses.replace(comparison, seconds=options.pretrain_seconds, steps=None)
    return dataclasses.replace(comparison, data=tuning, base=pretraining.pretrain(options.pretrain_rate))


def _dataset(options: Options, paths: tuple[str, ...], language: str, tokenizer: str, length: int) -> Dataset:
    with tempfile.TemporaryDirectory() as folder:
        if not paths:
            gather_sources(language, file := Path(folder, f"{language}.jsonl"), varied=options.model is not None)
            paths = (str(file),)
        config = DataConfig(paths, tokenizer, val_fraction=0)
        whole = load_dataset(config, length).train
        if not isinstance(whole, TextRows | Records) or len(whole) < 10:
            raise ValueError(
                f"{paths[0]} must be plain text of at least {10 * length:,} tokens, or ten records; "
                "give more, or other data"
            )
        share = min(0.1, max(2, options.val_tokens) / len(whole.tokens))
        return load_dataset(dataclasses.replace(config, val_fraction=share), length)


def _described(outcome: "Outcome") -> dict[str, Any]:
    def finite(loss: float) -> float | None:
        return loss if math.isfinite(loss) else None

    trials = [
        t._asdict() | {name: list(map(finite, getattr(t, name))) for name in ("losses", "other_losses")}
        for t in outcome.sweep + outcome.repeats
    ]
    numbers = {name: getattr(outcome, name) for name in ("seconds", "steps", "epochs", "bracketed")}
    return {"loss": finite(outcome.loss), "rate": outcome.best[0].rate, **numbers, "trials": trials}


def _table(outcomes: dict[str, "Outcome"], title: str) -> Table:
    caption = "* the lowest or highest rate tried, so a better one may lie beyond"
    table = Table("Recipe", "Loss", "Seeds' range", "Rate", "Steps", "Seconds", "Epochs", title=title, caption=caption)
    table.columns[0].overflow = "fold"
    if any(outcome.sweep[0].other_losses for outcome in outcomes.values()):
        table.add_column("Other text")
    for name, o in outcomes.items():
        spread = f"{np.ptp([trial.loss for trial in o.best]):.3f}" if len(o.best) > 1 else ""
        rate = f"{o.best[0].rate:g}{'' if o.bracketed else ' *'}"
        other = np.mean([trial.other_losses for trial in o.best], axis=0)
        table.add_row(
            name.replace(",", "\n"),
            f"{o.loss:.3f}",
            spread,
            rate,
            f"{o.steps:,}",
            f"{o.seconds:.1f}",
            f"{o.epochs:.2f}",
            *[f"{other[0]:.3f} to {other[1]:.3f}"] if len(other) else [],
        )
    return table
