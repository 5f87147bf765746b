"""`jsparse eval`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Literal

import tyro

from jsparse.checks import check_range
from jsparse.cli.flags import fields_for
from jsparse.cli.spelling import note
from jsparse.config.data import SourceConfig
from jsparse.config.training import Execution, Optimizer, Sparsity
from jsparse.data.dataset import load_examples
from jsparse.runs.folder import is_run, read_record, run_dataset
from jsparse.runs.sources import model_and_tokenizer


@dataclasses.dataclass(frozen=True)
class Options:
    """Give the loss and perplexity of a model, or of a run's newest checkpoint, over a text or the answers in chats."""

    model: tyro.conf.Positional[str]
    """A run's folder, an export, a delta, a Hugging Face folder or a name on the hub."""
    data: tuple[str, ...] = ()
    """Anything that --data of jsparse train takes. Default: the run's validation data."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8 and have no byte-order mark, such as cp1252."""
    text_field: str = "text"
    """The field of a JSON Lines record that holds its text, or its list of token ids."""
    chat_template: str | None = None
    """A file with the Jinja template for records of `messages`. Default: the tokenizer's, else a plain one."""
    batch_size: int | None = None
    """Sequences at a time. Default: one of the run's micro-batches, else 4."""
    block_size: int | None = None
    """Context, in tokens. Default: the run's, and for a Hugging Face model its own up to 1024."""
    tokenizer: str | None = None
    """For a model that comes without one, or to bring another chat template."""
    base: str | None = None
    """Where a delta's base is now, if it has moved."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Type of activations; auto is bfloat16 on an accelerator."""
    tensor_parallel: int = 1
    """Devices that share each layer."""
    data_parallel: int | None = None
    """Replicas that share each batch. Default: as many as the devices and the batch allow."""
    json: bool = False
    """Print one JSON object."""

    def __post_init__(self) -> None:
        check_range(self, "batch_size block_size", 1)


def run(options: Options) -> None:
    origin, execution = options.model, fields_for(Execution, options)
    model, tokenizer = model_and_tokenizer(origin, options.base, options.tokenizer)
    model = dataclasses.replace(model, block_size=options.block_size or model.block_size, max_positions=model.positions)
    folder = Path(origin).expanduser()
    record = read_record(folder) if is_run(folder) else None
    if options.data:
        source = fields_for(SourceConfig, options, tokenizer=tokenizer.name)
        examples, notes = load_examples(source, model.block_size, tokenizer, vocab_size=model.vocab_size)
    elif record is None:
        raise ValueError(f"{origin} is not a run, so it has no validation data; give --data")
    elif options.block_size or options.tokenizer or options.chat_template:
        raise ValueError(
            "a run's validation data has its own context, tokenizer and template; give --data to change them"
        )
    else:
        data = run_dataset(record.config, folder, record)
        if data.validation is None or data.fingerprint != record.data_fingerprint:
            raise ValueError(f"{folder} had no validation data, or its files have changed; give --data")
        examples, notes = data.validation, data.notes
    for text in notes:
        note(text)

    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.runs.weights import load_weights
    from jsparse.training.trainer import Trainer

    keep_compiled_steps()
    batch_size = options.batch_size or (
        record.config.length.batch_size // record.config.execution.grad_accum if record else 4
    )
    dense = Sparsity(active_fraction=1)
    trainer = Trainer(model, dense, Optimizer(), execution, batch_size=batch_size, steps=1, length=examples.length)
    loss = trainer.evaluate(trainer.place(load_weights(origin, model, note, options.base)), examples)
    if not loss < 700:  # The exponential overflows soon after.
        raise ValueError(f"the model in {origin} has diverged, and has no finite perplexity; train it at a lower rate")
    result = {"loss": loss, "perplexity": math.exp(loss)}
    print(json.dumps(result) if options.json else "loss {loss:.4f}  perplexity {perplexity:.2f}".format(**result))
