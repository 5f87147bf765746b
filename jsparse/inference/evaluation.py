"""A stored model's loss on some data."""

import dataclasses
import math
from pathlib import Path
from typing import NamedTuple

from jsparse.config.data import SourceConfig
from jsparse.config.model import GPTConfig
from jsparse.config.training import Execution, Optimizer, Sparsity
from jsparse.data import in_memory
from jsparse.data.batches import Examples, TextRows, length_groups, long_batches
from jsparse.data.dataset import load_examples
from jsparse.data.packing import Packed, max_segments, pack_rows, packed_length
from jsparse.io.tensors import Tensors
from jsparse.store.folder import run_dataset
from jsparse.store.stored_model import StoredModel

DEFAULT_BATCH_SIZE = 4


class Evaluation(NamedTuple):
    """The mean loss in nats over every target, and its exponential."""

    loss: float
    perplexity: float


def evaluate(
    stored: StoredModel,
    source: SourceConfig,
    execution: Execution,
    batch_size: int | None,
    block_size: int | None,
    *,
    pack: bool,
) -> Evaluation:
    """On `source.data`, or without any on a run's validation data, which is also packed if the run's was."""
    config, run = stored.config, stored.record and stored.record.config
    config = dataclasses.replace(config, block_size=block_size or config.block_size, max_positions=config.positions)
    if source.data:
        if run and source.prompt_format == "auto":  # A model is asked in the way that it was taught.
            source = dataclasses.replace(source, prompt_format=run.dataset.prompt_format)
        context = None if block_size else config.positions
        usual = block_size or (run and run.dataset.short_block_size) or config.block_size
        with in_memory.removed_afterwards(source.data):
            examples, notes = load_examples(
                source, usual, stored.tokenizer, vocab_size=config.vocab_size, pack=pack, context=context
            )
        config = dataclasses.replace(config, block_size=max(config.block_size, length_groups(examples)[-1].length))
    else:
        examples, notes = _validation(stored, changed=bool(block_size or source.chat_template))
        if pack and not isinstance(examples, Packed | TextRows):
            usual = (run and run.dataset.short_block_size) or config.block_size
            examples = pack_rows(examples, packed_length(examples, usual))
    for note in notes:
        stored.log(note)
    batch_size = batch_size or (run.length.batch_size // run.execution.grad_accum if run else DEFAULT_BATCH_SIZE)
    from jsparse.store.weights import weights_to_run

    weights = weights_to_run(stored.weights(), stored.name, config, execution)
    loss = mean_loss(weights, config, examples, execution, batch_size)
    if not loss < 700:  # The exponential overflows soon.
        raise ValueError(
            f"the model in {stored.name} has diverged, and has no finite perplexity; train it at a lower rate"
        )
    return Evaluation(loss, math.exp(loss))


def _validation(stored: StoredModel, *, changed: bool) -> tuple[Examples, list[str]]:
    if (record := stored.record) is None:
        raise ValueError(f"{stored.name} is not a run, so it has no validation data; give `data`")
    if changed or not stored.own_tokenizer:
        raise ValueError(
            "a run's validation data has its own context, tokenizer and template; give `data` to change them"
        )
    data = run_dataset(record.config, Path(stored.name), record, writes=False)
    if data.fingerprint != record.data_fingerprint:
        raise ValueError(f"{stored.name} has lost its validation data, as its files have changed; give `data`")
    if data.validation is None:
        raise ValueError(f"{stored.name} had no validation data, as all its data trained; give `data`")
    return data.validation, data.notes


def mean_loss(weights: Tensors, config: GPTConfig, examples: Examples, execution: Execution, batch_size: int) -> float:
    from jsparse.tasks.language import LanguageTask
    from jsparse.training.trainer import Trainer

    task = LanguageTask(config, examples.length, max_segments(examples), (), long_batches(batch_size, examples))
    dense = Sparsity(active_fraction=1)
    trainer = Trainer(task, dense, Optimizer(), execution, batch_size=batch_size, steps=1, quick_start=True)
    return trainer.evaluate(trainer.place(weights), examples)
