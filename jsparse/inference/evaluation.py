"""A stored model's loss and token accuracy on some data."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jsparse.config.data import SourceConfig
from jsparse.config.methods import Full
from jsparse.config.model import GPTConfig
from jsparse.config.training import Execution, Optimizer
from jsparse.data.batches import Examples, TextRows, has_few_targets, length_groups, long_batches
from jsparse.data.dataset import Dataset, load_examples
from jsparse.data.mixing import Source, measure_sources
from jsparse.data.packing import Packed, max_segments, pack_rows, packed_length
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.io.tensors import Tensors
from jsparse.printable import Log
from jsparse.store.kept_tokens import run_dataset
from jsparse.store.sources import ModelSource

DEFAULT_BATCH_SIZE = 4


class Evaluation(NamedTuple):
    """What `LanguageModel.evaluate` found."""

    loss: float
    """The mean in nats over every target."""
    perplexity: float
    token_accuracy: float
    """The share of the targets that are the model's likeliest token."""
    exact_match: float | None = None
    """With `generate`, the share of the answers that are right, or the mean of the `metric`."""
    answers: int | None = None
    """How many answers the model wrote."""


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
    from jsparse.parallel.mesh import find_devices

    config, run = source.described_model(), source.record and source.record.config
    config = dataclasses.replace(config, block_size=block_size or config.block_size, max_positions=config.positions)
    usual_length = block_size or (run and run.dataset.short_block_size) or config.block_size
    sources: Sequence[Source] = ()
    if isinstance(data, SourceConfig):
        context = None if block_size else config.positions
        examples, notes = load_examples(
            data, usual_length, tokenizer, vocab_size=config.vocab_size, pack=pack, context=context
        )
        config = dataclasses.replace(config, block_size=max(config.block_size, length_groups(examples)[-1].length))
    else:
        assert data.validation is not None
        examples, notes, sources = data.validation, data.notes, data.sources
        if pack and not sources and not isinstance(examples, Packed | TextRows):
            examples = pack_rows(examples, packed_length(examples, usual_length))
    for note in notes:
        log(note)

    batch_size = batch_size or (run.length.batch_size // run.execution.grad_accum if run else DEFAULT_BATCH_SIZE)
    on_accelerator = find_devices(execution.device)[0].platform != "cpu"
    in_bfloat16 = execution.dtype == "bfloat16" or (execution.dtype == "auto" and on_accelerator)
    weights = source.weights(config, log, bfloat16=in_bfloat16)
    means = measure(weights, config, examples, execution, batch_size, sources)
    loss = means["loss"]
    if not loss < 700:  # The exponential overflows soon.
        raise ValueError(
            f"the model in {source} has diverged, and has no finite perplexity; train it at a lower learning rate"
        )
    return Evaluation(loss, math.exp(loss), means["token_accuracy"])


def chosen_data(source: ModelSource, given: SourceConfig) -> SourceConfig | Dataset:
    """Return the files that are `given`, to be read as the model was taught, or without any the run's own data."""
    record = source.record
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
    weights: Tensors,
    config: GPTConfig,
    examples: Examples,
    execution: Execution,
    batch_size: int,
    sources: Sequence[Source] = (),
) -> dict[str, float]:
    """Return the mean "loss" and the "token_accuracy" of `weights`."""
    from jsparse.tasks.language import LanguageTask
    from jsparse.training.trainer import Trainer

    sets = examples, *(source.validation for source in sources)
    long = long_batches(batch_size, *sets)
    task = LanguageTask(config, examples.length, max_segments(*sets), (), long, skip_ignored=has_few_targets(examples))
    dense = Full()
    trainer = Trainer(task, dense, Optimizer(), execution, batch_size=batch_size, steps=1, quick_start=True)
    return measure_sources(functools.partial(trainer.measure, trainer.place(weights)), examples, sources)
