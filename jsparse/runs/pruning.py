"""What pruning a model has cost and saved."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from flax import nnx

from jsparse.config.run import RunConfig
from jsparse.inference.evaluation import mean_loss
from jsparse.io.parameters import count_weights, held_shapes
from jsparse.layers.spec import DEFAULT_LAYERS
from jsparse.names import named_leaves
from jsparse.printable import Log, format_size
from jsparse.runs.result import PrunedRun, Run
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.folder import RunRecord, read_record
from jsparse.store.kept_tokens import run_dataset
from jsparse.store.metrics import LossCurve, format_loss
from jsparse.store.sources import open_source
from jsparse.tasks.pruned import PrunedTask


def assessed(run: Run, log: Log) -> PrunedRun:
    """A `run` that has ended, with its losses and sizes, which are also logged. Every process must call this."""
    config, curve = (record := read_record(run.path)).config, LossCurve(run.metrics)
    task = PrunedTask(config.pruning, config.model)
    model = nnx.eval_shape(lambda: task.build(DEFAULT_LAYERS, config.execution))
    result = PrunedRun(
        **{field.name: getattr(run, field.name) for field in dataclasses.fields(run)},
        loss_before=_source_loss(run, record, log) if curve.val_losses else None,
        loss_pruned=curve.untrained,
        loss_recovered=curve.val_losses.get(curve.best_of(Checkpoints(run.path).steps()) or 0),
        bytes_before=4 * sum(map(math.prod, held_shapes(config.model).values())),
        bytes_after=sum(leaf.size * leaf.dtype.itemsize for leaf in named_leaves(nnx.state(model)).values()),
    )
    for line in _lines(result, config):
        log(line)
    return result


def _source_loss(run: Run, record: RunRecord, log: Log) -> float | None:
    config = record.config
    try:
        source = open_source(config.init.init_from or "", config.init.base).weights(config.model, log)
        examples: Any = run_dataset(config, run.path, record).validation
        return mean_loss(source, config.model, examples, config.execution, config.length.batch_size)
    except ValueError as error:  # A run that was resumed may have outlived its source.
        log(f"note: the loss before pruning cannot be measured ({error})")
        return None


def _lines(run: PrunedRun, config: RunConfig) -> Iterator[str]:
    losses = {"before pruning": run.loss_before, "after pruning": run.loss_pruned, "after recovery": run.loss_recovered}
    if known := [f"{format_loss(loss)} {when}" for when, loss in losses.items() if loss is not None]:
        yield f"Validation loss: {', '.join(known)}"
    else:
        yield "note: the run has no validation data, so what pruning cost is not known"
    yield (
        f"Size: {count_weights(config.model, config.pruning):,} of {count_weights(config.model):,} parameters; "
        f"{format_size(run.bytes_after)} in float32 with the patterns, from {format_size(run.bytes_before)}"
    )
