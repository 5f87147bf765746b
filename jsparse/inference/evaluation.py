"""A stored model's loss on some data."""

import dataclasses
import math
from typing import NamedTuple

from jsparse.config.data import SourceConfig
from jsparse.config.methods import Full
from jsparse.config.model import GPTConfig
from jsparse.config.training import Execution, Optimizer
from jsparse.data import in_memory
from jsparse.data.batches import Examples, TextRows, has_few_targets, length_groups, long_batches
from jsparse.data.dataset import load_examples
from jsparse.data.packing import Packed, max_segments, pack_rows, packed_length
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.io.tensors import Tensors
from jsparse.printable import Log
from jsparse.store.kept_tokens import run_dataset
from jsparse.store.sources import ModelSource

DEFAULT_BATCH_SIZE = 4


class Evaluation(NamedTuple):
    """The mean loss in nats over every target, and its exponential."""

    loss: float
    perplexity: float


def evaluate(
    source: ModelSource,
    tokenizer: Tokenizer,
    data: SourceConfig,
    execution: Execution,
    batch_size: int | None,
    block_size: int | None,
    log: Log,
    *,
    pack: bool,
) -> Evaluation:
    """Score the files that `data` names, or without any a run's validation data, which is packed if the run's was."""
    from jsparse.parallel.mesh import find_devices

    config, run = source.described_model(), source.record and source.record.config
    config = dataclasses.replace(config, block_size=block_size or config.block_size, max_positions=config.positions)
    usual_length = block_size or (run and run.dataset.short_block_size) or config.block_size
    if data.data:
        if run and data.prompt_format == "auto":  # A model is asked in the way that it was taught.
            data = dataclasses.replace(data, prompt_format=run.dataset.prompt_format)
        context = None if block_size else config.positions
        with in_memory.removed_afterwards(data.data):
            examples, notes = load_examples(
                data, usual_length, tokenizer, vocab_size=config.vocab_size, pack=pack, context=context
            )
        config = dataclasses.replace(config, block_size=max(config.block_size, length_groups(examples)[-1].length))
    else:
        examples, notes = _validation_data(source)
        if pack and not isinstance(examples, Packed | TextRows):
            examples = pack_rows(examples, packed_length(examples, usual_length))
    for note in notes:
        log(note)

    batch_size = batch_size or (run.length.batch_size // run.execution.grad_accum if run else DEFAULT_BATCH_SIZE)
    on_accelerator = find_devices(execution.device)[0].platform != "cpu"
    in_bfloat16 = execution.dtype == "bfloat16" or (execution.dtype == "auto" and on_accelerator)
    loss = mean_loss(source.weights(config, log, bfloat16=in_bfloat16), config, examples, execution, batch_size)
    if not loss < 700:  # The exponential overflows soon.
        raise ValueError(
            f"the model in {source} has diverged, and has no finite perplexity; train it at a lower learning rate"
        )
    return Evaluation(loss, math.exp(loss))


def _validation_data(source: ModelSource) -> tuple[Examples, list[str]]:
    record = source.record
    if record is None:
        raise ValueError(f"{source} is not a run, so it has no validation data; give `data`")
    data = run_dataset(record.config, source.path, record, writes=False)
    if data.fingerprint != record.data_fingerprint:
        raise ValueError(f"{source} has lost its validation data, as its files have changed; give `data`")
    if data.validation is None:
        raise ValueError(f"{source} had no validation data, as all its data trained; give `data`")
    return data.validation, data.notes


def mean_loss(weights: Tensors, config: GPTConfig, examples: Examples, execution: Execution, batch_size: int) -> float:
    from jsparse.tasks.language import LanguageTask
    from jsparse.training.trainer import Trainer

    long = long_batches(batch_size, examples)
    task = LanguageTask(
        config, examples.length, max_segments(examples), (), long, skip_ignored=has_few_targets(examples)
    )
    dense = Full()
    trainer = Trainer(task, dense, Optimizer(), execution, batch_size=batch_size, steps=1, quick_start=True)
    return trainer.evaluate(trainer.place(weights), examples)
