"""`jsparse eval`."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Literal

import tyro

from jsparse.checks import check_range
from jsparse.cli.flags import fields_for
from jsparse.data.config import SourceConfig
from jsparse.data.dataset import load_examples
from jsparse.training.config import Execution, Sparsity
from jsparse.training.printable import note
from jsparse.training.run_folder import read_record, read_tokenizer, run_dataset


@dataclasses.dataclass(frozen=True)
class Options:
    """Give the loss and perplexity of a run's newest checkpoint, over every token of a text."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    data: tuple[str, ...] = ()
    """Anything that --data of jsparse train takes. Default: the run's validation data."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8 and have no byte-order mark, such as cp1252."""
    text_field: str = "text"
    """The field of a JSON Lines record that holds its text, or its list of token ids."""
    batch_size: int | None = None
    """Sequences at a time. Default: one of the run's micro-batches."""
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
        check_range(self, "batch_size", 1)


def run(options: Options) -> None:
    folder, execution = options.run.expanduser(), fields_for(Execution, options)
    record = read_record(folder)
    config = record.config
    if options.data:
        source = fields_for(SourceConfig, options)
        examples, notes = load_examples(source, config.model.block_size, read_tokenizer(folder))
    else:
        data = run_dataset(config, folder, record)
        if data.validation is None or data.fingerprint != record.data_fingerprint:
            raise ValueError(f"{folder} had no validation data, or its files have changed; give --data")
        examples, notes = data.validation, data.notes
    for text in notes:
        note(text)

    from jsparse.training.compile_cache import keep_compiled_steps
    from jsparse.training.trainer import Trainer
    from jsparse.training.weights import load_weights

    keep_compiled_steps()
    batch_size = options.batch_size or config.course.batch_size // config.execution.grad_accum
    dense = Sparsity(active_fraction=1)
    trainer = Trainer(config.model, dense, config.optimizer, execution, batch_size=batch_size, steps=1)
    loss = trainer.evaluate(trainer.init(0, load_weights(folder, config.model, note)), examples)
    if not loss < 700:  # The exponential overflows soon after.
        raise ValueError(f"the model in {folder} has diverged, and has no finite perplexity; train it at a lower rate")
    result = {"loss": loss, "perplexity": math.exp(loss)}
    print(json.dumps(result) if options.json else "loss {loss:.4f}  perplexity {perplexity:.2f}".format(**result))
