"""Pruning a trained model in one shot, and reporting what that has cost and saved.

A weight's score is its size times that of its input, as in Wanda.
"""

import gc
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils

from jsparse.config.run import RunConfig
from jsparse.data.batches import Batch, BatchSource
from jsparse.inference.evaluation import measure
from jsparse.io.parameters import build_model, count_weights, held_shapes
from jsparse.io.tensors import Tensors
from jsparse.layers.linear import Linear
from jsparse.layers.spec import DEFAULT_LAYERS
from jsparse.models.gpt import GPT
from jsparse.models.sparse import SparseMatrix
from jsparse.names import named_leaves
from jsparse.parallel import hosts
from jsparse.parallel.mesh import find_devices
from jsparse.printable import Log, format_size
from jsparse.runs.result import PrunedRun, Run
from jsparse.sparse.layer import largest
from jsparse.store.checkpoints import Checkpoints
from jsparse.store.folder import RunRecord, read_record
from jsparse.store.kept_tokens import run_dataset
from jsparse.store.metrics import LossCurve, format_loss
from jsparse.store.sources import open_source
from jsparse.tasks.pruned import PrunedTask

Norms = dict[str, np.ndarray]
"""For each layer's name, an array `[inputs]`."""


class _Recording(Linear):
    """A linear layer that keeps its latest input."""

    def __call__(self, x: Array) -> Array:
        self.inputs = nnx.Intermediate(x)
        return super().__call__(x)


def calibrated(
    weights: Tensors, task: PrunedTask, config: RunConfig, source: BatchSource, examples: int, log: Log
) -> Tensors:
    """Prune `weights` by the first rows of `source`, which has so many `examples`. Every process must call this."""
    count = min(config.pruning.calibration_rows, examples)
    if not count:
        return pruned(weights, task.matrices, {})
    log(f"Measuring the activations on {count:,} rows")
    places = (divmod(number, config.length.batch_size) for number in range(count))
    rows = (source(step, slice(row, row + 1)) for step, row in places)
    device = next(d for d in find_devices(config.execution.device) if d.process_index == jax.process_index())
    dtype = None if config.execution.dtype == "auto" else config.execution.dtype
    with jax.default_device(device):
        norms = input_norms(weights, task, rows, dtype)
    gc.collect()  # The dense model is in reference cycles, and the training state needs its room.
    if not all(np.isfinite(norm).all() for norm in norms.values()):
        raise ValueError(
            f"the activations of {config.init.init_from} are not finite; give a model that has not diverged"
        )
    if hosts.is_distributed():  # Cards may round differently, and all replicas must prune alike.
        norms = multihost_utils.broadcast_one_to_all(norms)
    return pruned(weights, task.matrices, norms)


def input_norms(weights: Tensors, task: PrunedTask, batches: Iterable[Batch], dtype: str | None) -> Norms:
    """Return the Euclidean norm of each input of each sparse layer, over all tokens, as the dense model has them."""
    dense = build_model(task.config, weights, dtype)
    params = nnx.state(dense)
    graph = nnx.graphdef(
        nnx.eval_shape(lambda: GPT(task.config, dtype=dense.dtype, linear=_Recording, rngs=nnx.Rngs(0)))
    )

    @jax.jit
    def squares(params: nnx.State, batch: Batch) -> dict[str, Array]:
        model = nnx.merge(graph, params, copy=True)
        task.losses(model, batch)
        inputs = named_leaves(nnx.state(model, nnx.Intermediate))
        # A prompt counts, though it has no targets. What follows the last target is padding.
        real = (jax.lax.cummax(jnp.asarray(batch.targets), axis=1, reverse=True) >= 0)[..., None]
        chosen = {matrix.layer: inputs[f"{matrix.layer}.inputs"].astype(jnp.float32) for matrix in task.matrices}
        return {layer: jnp.square(x).sum(axis=(0, 1), where=real) for layer, x in chosen.items()}

    totals = {matrix.layer: np.zeros(matrix.shape[1]) for matrix in task.matrices}
    for batch in batches:
        for layer, sums in jax.device_get(squares(params, batch)).items():
            totals[layer] += sums
    return {layer: np.sqrt(total).astype(np.float32) for layer, total in totals.items()}


def pruned(weights: Tensors, matrices: Sequence[SparseMatrix], norms: Norms) -> Tensors:
    """Replace each of `matrices` with its values and a mask. A layer without `norms` is scored by its weights alone."""
    owners = {name: matrix for matrix in matrices for name in matrix.shapes}
    latest: dict[str, np.ndarray] = {}

    def read(name: str) -> np.ndarray:
        if name in owners and name not in latest:
            matrix = owners[name]
            weight = weights[matrix.weight].astype(np.float32)
            latest.clear()
            latest.update(matrix.stored(weight, kept_cells(matrix, weight, norms.get(matrix.layer, 1))))
        return latest[name] if name in owners else weights[name]

    gone = {matrix.weight for matrix in matrices}
    rest = ((name, shape) for name, shape in weights.shapes.items() if name not in gone)
    return Tensors(dict(itertools.chain(rest, *(matrix.shapes.items() for matrix in matrices))), read)


def kept_cells(matrix: SparseMatrix, weight: np.ndarray, norms: np.ndarray | int) -> np.ndarray:
    """Return which cells of `weight` `[outputs, inputs]` stay, as bool `[cells]`. `norms` is `[inputs]`, or 1.

    Each row keeps its best cells, in equal numbers, and what remains of the count goes to the best of the runners-up.
    Cells that are zero already are dropped first, so that a model that was pruned before keeps its pattern.
    """
    scores = matrix.sizes(matrix.cut(weight * norms)).reshape(matrix.grid)
    ranks = np.empty(matrix.grid, np.int32)
    np.put_along_axis(ranks, np.argsort(-scores, axis=1, kind="stable"), np.arange(matrix.grid[1]), axis=1)
    ranks = ranks.ravel() + matrix.grid[1] * (matrix.sizes(matrix.cut(weight)) == 0)
    last = np.partition(ranks, matrix.count - 1)[matrix.count - 1]
    kept = ranks < last
    rivals = np.flatnonzero(ranks == last)
    kept[rivals[largest(scores.ravel()[rivals], matrix.count - kept.sum())]] = True
    return kept


def assessed(run: Run, log: Log) -> PrunedRun:
    """Measure and log the losses and sizes of a `run` that has ended. Every process must call this."""
    record = read_record(run.path)
    config, curve = record.config, LossCurve(run.metrics)
    task = PrunedTask(config.pruning, config.model)
    model = nnx.eval_shape(lambda: task.build(DEFAULT_LAYERS, config.execution))
    result = PrunedRun(
        run.path,
        run.metrics,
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
        return measure(source, config.model, examples, config.execution, config.length.batch_size)["loss"]
    except ValueError as error:  # A run that was resumed may have outlived its source.
        log(f"note: the loss before pruning cannot be measured ({error})")
        return None


def _lines(run: PrunedRun, config: RunConfig) -> Iterator[str]:
    losses = {"before pruning": run.loss_before, "after pruning": run.loss_pruned, "after recovery": run.loss_recovered}
    known = [f"{format_loss(loss)} {when}" for when, loss in losses.items() if loss is not None]
    if known:
        yield f"Validation loss: {', '.join(known)}"
    else:
        yield "note: the run has no validation data, so what pruning cost is not known"
    yield (
        f"Size: {count_weights(config.model, config.pruning):,} of {count_weights(config.model):,} parameters; "
        f"{format_size(run.bytes_after)} in float32 with the patterns, from {format_size(run.bytes_before)}"
    )
