"""A stored model's loss and token accuracy on some data."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from jsparse.config.data import PREFERENCES, SourceConfig
from jsparse.config.methods import Full
from jsparse.config.model import GPTConfig
from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import Examples, TextRows, has_few_targets, length_groups, long_batches
from jsparse.data.dataset import Dataset, load_whole
from jsparse.data.mixing import Source, measure_sources
from jsparse.data.packing import Packed, max_segments, pack_rows, packed_length
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.io.tensors import Tensors
from jsparse.printable import Log
from jsparse.store.kept_tokens import run_dataset
from jsparse.store.model_source import ModelSource

if TYPE_CHECKING:
    from jsparse.tasks.language import LanguageTask
    from jsparse.training.trainer import Trainer

DEFAULT_BATCH_SIZE = 4


class Evaluation(NamedTuple):
    """What `LanguageModel.evaluate` found."""

    loss: float
    """The mean in nats over every target, or the loss of DPO or KTO, which have no perplexity or token accuracy."""
    perplexity: float | None
    token_accuracy: float | None
    """The share of the targets that are the model's likeliest token."""
    exact_match: float | None = None
    """With `generate`, the share of the answers that are right, or the mean of the `metric`."""
    answers: int | None = None
    """How many answers the model wrote."""
    ranking_accuracy: float | None = None
    """The share of the preferences whose margin is positive."""
    margin: float | None = None
    """Their mean margin, in nats."""


def evaluate(
    source: ModelSource,
    tokenizer: Tokenizer,
    data: SourceConfig | Dataset,
    execution: Execution,
    batch_size: int | None,
    block_size: int | None,
    log: Log,
    *,
    pack: bool,
) -> Evaluation:
    """Score the files that `data` names, or a run's validation data, which is packed if the run's was."""
    from jsparse.inference.reference import give_reference
    from jsparse.parallel.mesh import find_devices
    from jsparse.tasks.choice import task_for

    config, run = source.described_model(), source.record and source.record.config
    config = dataclasses.replace(config, block_size=block_size or config.block_size, max_positions=config.positions)
    usual_length = block_size or (run and run.dataset.short_block_size) or config.block_size
    if isinstance(data, SourceConfig):
        context = None if block_size else config.positions
        data = load_whole(data, usual_length, tokenizer, vocab_size=config.vocab_size, pack=pack, context=context)
        examples, longest = data.train, min(length_groups(data.train)[-1].length, config.positions)
        config = dataclasses.replace(config, block_size=max(config.block_size, longest))
    else:
        assert data.validation is not None
        examples = data.validation
        if pack and not data.sources and not isinstance(examples, Packed | TextRows):
            examples = pack_rows(examples, packed_length(examples, usual_length))
    for note in data.notes:
        log(note)

    batch_size = batch_size or (run.length.batch_size // run.execution.grad_accum if run else DEFAULT_BATCH_SIZE)
    on_accelerator = find_devices(execution.device)[0].platform != "cpu"
    in_bfloat16 = execution.dtype == "bfloat16" or (execution.dtype == "auto" and on_accelerator)
    make_task = task_for(data, run.preference.beta if run else None)
    trainer = _trainer(make_task, config, examples, execution, batch_size, data.sources)
    if data.objective in PREFERENCES:
        give_reference(source, trainer, config, data, examples, log, bfloat16=in_bfloat16)
    weights = trainer.place(source.weights(config, log, bfloat16=in_bfloat16))
    means = measure_sources(functools.partial(trainer.measure, weights), examples, data.sources)
    loss = means["loss"]
    if data.objective in PREFERENCES and math.isfinite(loss):
        return Evaluation(loss, None, None, ranking_accuracy=means["ranking_accuracy"], margin=means["margin"])
    if not loss < 700:  # The exponential overflows soon.
        raise ValueError(
            f"the model in {source} has diverged, and has no finite perplexity; train it at a lower learning rate"
        )
    return Evaluation(loss, math.exp(loss), means["token_accuracy"])


def chosen_data(source: ModelSource, given: SourceConfig) -> SourceConfig | Dataset:
    """Return the files that are `given`, to be read as the model was taught, or without any the run's own data."""
    record = source.record
    taught = record.objective if record else "sft"
    if not given.data and given.objective not in ("auto", taught):
        raise ValueError(
            f"a run's validation data has its own objective; give `data` for `objective` {given.objective}"
        )
    if given.objective == "custom":
        raise ValueError("`objective` custom is for training; leave it out to get the ordinary loss")
    if given.objective == "auto" and taught not in PREFERENCES:
        given = dataclasses.replace(given, objective="sft")
    if given.data and record and given.prompt_format == "auto":
        return dataclasses.replace(given, prompt_format=record.config.dataset.prompt_format)
    if given.data:
        return given
    if record is None:
        raise ValueError(f"{source} is not a run, so it has no validation data; give `data`")
    data = run_dataset(record.config, source.path, record, writes=False)
    if data.fingerprint != record.data_fingerprint:
        raise ValueError(f"{source} has lost its validation data, as its files have changed; give `data`")
    if data.validation is None:
        raise ValueError(f"{source} had no validation data, as all its data trained; give `data`")
    return data


def measure(
    weights: Tensors, config: GPTConfig, examples: Examples, execution: Execution, batch_size: int
) -> dict[str, float]:
    """Return the mean "loss" and the "token_accuracy" of `weights`."""
    from jsparse.tasks.language import LanguageTask

    trainer = _trainer(LanguageTask, config, examples, execution, batch_size)
    return trainer.measure(trainer.place(weights), examples)


def _trainer(
    make_task: Callable[..., "LanguageTask"],
    config: GPTConfig,
    examples: Examples,
    execution: Execution,
    batch_size: int,
    sources: Sequence[Source] = (),
) -> "Trainer":
    """Return a trainer that scores `examples`, and the parts of them that belong to each of the `sources`."""
    from jsparse.training.trainer import Trainer

    sets = examples, *(source.validation for source in sources)
    long = long_batches(batch_size, *sets)
    task = make_task(config, examples.length, max_segments(*sets), (), long, skip_ignored=has_few_targets(examples))
    return Trainer(task, Full(), Optimizer(), execution, batch_size=batch_size, steps=1, quick_start=True)
