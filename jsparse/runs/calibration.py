"""Pruning a trained model in one shot, by each weight's size times that of its input (Wanda)."""

import gc
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils

from jsparse.config.run import RunConfig
from jsparse.data.batches import BatchSource
from jsparse.io.parameters import build_model
from jsparse.io.tensors import Tensors
from jsparse.layers.linear import Linear
from jsparse.models.gpt import GPT
from jsparse.models.sparse import SparseMatrix
from jsparse.names import named_leaves
from jsparse.parallel import hosts
from jsparse.parallel.mesh import find_devices
from jsparse.printable import Log
from jsparse.sparse.layer import largest
from jsparse.tasks.pruned import PrunedTask


class _Recording(Linear):
    def __call__(self, x: Array) -> Array:
        self.inputs = nnx.Intermediate(x)
        return super().__call__(x)


def calibrated(
    weights: Tensors, task: PrunedTask, config: RunConfig, source: BatchSource, examples: int, log: Log
) -> Tensors:
    """`weights` pruned on the first rows of `source`, which has so many `examples`. Every process must call this."""
    if not (count := min(config.pruning.calibration_rows, examples)):
        return pruned(weights, task.matrices, {})
    log(f"Measuring the activations on {count:,} rows")
    places = (divmod(number, config.length.batch_size) for number in range(count))
    rows = (source(step, slice(row, row + 1)) for step, row in places)
    device = next(d for d in find_devices(config.execution.device) if d.process_index == jax.process_index())
    with jax.default_device(device):
        norms = input_norms(weights, task, rows, None if (dtype := config.execution.dtype) == "auto" else dtype)
    gc.collect()  # The dense model lies in cycles, and the training state needs its room.
    if not all(np.isfinite(norm).all() for norm in norms.values()):
        raise ValueError(
            f"the activations of {config.init.init_from} are not finite; give a model that has not diverged"
        )
    # Cards may round differently, and all replicas must prune alike.
    return pruned(
        weights, task.matrices, multihost_utils.broadcast_one_to_all(norms) if hosts.is_distributed() else norms
    )


def input_norms(weights: Tensors, task: PrunedTask, batches: Iterable[Any], dtype: Any) -> dict[str, np.ndarray]:
    """For each sparse layer, `[in]`: the Euclidean norm of each input in the dense model, over all tokens."""
    params = nnx.state(dense := build_model(task.config, weights, dtype))
    graph = nnx.graphdef(
        nnx.eval_shape(lambda: GPT(task.config, dtype=dense.dtype, linear=_Recording, rngs=nnx.Rngs(0)))
    )

    @jax.jit
    def squares(params: Any, batch: Any) -> dict[str, Array]:
        task.losses(model := nnx.merge(graph, params, copy=True), batch)
        inputs = named_leaves(nnx.state(model, nnx.Intermediate))
        # A prompt counts, though it has no targets. What follows the last target is padding.
        real = (jax.lax.cummax(batch.targets, axis=1, reverse=True) >= 0)[..., None]
        chosen = {matrix.layer: inputs[f"{matrix.layer}.inputs"].astype(jnp.float32) for matrix in task.matrices}
        return {layer: jnp.square(x).sum(axis=(0, 1), where=real) for layer, x in chosen.items()}

    totals = {matrix.layer: np.zeros(matrix.shape[1]) for matrix in task.matrices}
    for batch in batches:
        for layer, sums in jax.device_get(squares(params, batch)).items():
            totals[layer] += sums
    return {layer: np.sqrt(total).astype(np.float32) for layer, total in totals.items()}


def pruned(weights: Tensors, matrices: Sequence[SparseMatrix], norms: Mapping[str, np.ndarray]) -> Tensors:
    """`weights` with values and a mask for each of `matrices`. A layer without `norms` goes by its weights alone."""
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


def kept_cells(matrix: SparseMatrix, weight: np.ndarray, norms: Any) -> np.ndarray:
    """bool `[cells]`: the best of each row, in equal numbers, and what remains of the count for the best of the next.

    Cells that are zero already go first, so that a model that was pruned before keeps its pattern.
    """
    scores = matrix.sizes(matrix.cut(weight * norms)).reshape(matrix.grid)
    ranks = np.empty(matrix.grid, np.int32)
    np.put_along_axis(ranks, np.argsort(-scores, axis=1, kind="stable"), np.arange(matrix.grid[1]), axis=1)
    ranks = ranks.ravel() + matrix.grid[1] * (matrix.sizes(matrix.cut(weight)) == 0)
    kept = ranks < (last := np.partition(ranks, matrix.count - 1)[matrix.count - 1])
    rivals = np.flatnonzero(ranks == last)
    kept[rivals[largest(scores.ravel()[rivals], matrix.count - kept.sum())]] = True
    return kept
