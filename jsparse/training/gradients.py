"""The loss of a batch and its gradient, summed over micro-batches and data replicas."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jsparse.data.batches import Batch
from jsparse.layers.compact import sparse_value_and_grad
from jsparse.layers.dropout import fold_each
from jsparse.layouts.chunks import Selection, sum_dtype
from jsparse.layouts.names import replace_leaves
from jsparse.models.gpt import GPT
from jsparse.ops.varying import varying_axes, varying_over
from jsparse.parallel.axis import Axis
from jsparse.training.config import Execution

Weights = dict[str, Array]


class _MicroBatch(NamedTuple):
    inputs: Array
    targets: Array
    keys: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """The mean cross-entropy as a function of named weights. `model` gives the structure only, and may be abstract."""

    model: GPT
    data: Axis
    execution: Execution
    sparse_dx: bool

    def bind(self, weights: Weights) -> GPT:
        graph, params = nnx.split(self.model)
        return nnx.merge(graph, replace_leaves(params, weights))

    def total_loss(self, weights: Weights, batch: Batch) -> tuple[Array, Array]:
        """The loss without dropout, summed over the targets of `batch`, and their number."""
        model = self.bind(self.data.vary(weights))
        losses = lax.map(lambda b: model.loss(*b, implementation=self.execution.backend), self._cut(tuple(batch)))
        return self.data.sum(losses.sum()), self.count_targets(batch)

    def gradient(
        self, weights: Weights, batch: Batch, n_targets: Array, key: Array, selection: Selection | None
    ) -> tuple[Array, Any]:
        """The mean loss over all replicas' `n_targets`, and its gradient: `Compact` with a selection, else by name.

        Replicas exchange their gradients once, after the last micro-batch, in float32.
        """
        rows = len(batch.inputs)
        keys = fold_each(key, self.data.index() * rows + jnp.arange(rows))
        weights = self.data.vary(weights)

        def loss(model: GPT, part: _MicroBatch) -> Array:
            options: dict[str, Any] = {"remat": self.execution.remat, "implementation": self.execution.backend}
            return model.loss(part.inputs, part.targets, dropout_keys=part.keys, **options) / jnp.maximum(n_targets, 1)

        def of_part(part: _MicroBatch) -> tuple[Array, Any]:
            if selection is None:
                return jax.value_and_grad(lambda w: loss(self.bind(w), part))(weights)
            compute = sparse_value_and_grad(loss, sparse_dx=self.sparse_dx, implementation=self.execution.backend)
            return compute(self.bind(weights), selection, part)

        whole = _MicroBatch(jnp.asarray(batch.inputs), jnp.asarray(batch.targets), keys)
        result = of_part(whole) if self.execution.grad_accum == 1 else _sum_over(of_part, self._cut(whole))
        return self.data.sum(jax.tree.map(lambda x: x.astype(sum_dtype(x)), result))

    def count_targets(self, batch: Batch) -> Array:
        return self.data.sum(jnp.sum(batch.targets >= 0, dtype=jnp.int32))

    def _cut(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(self.execution.grad_accum, -1, *x.shape[1:]), tree)


def _sum_over(function: Callable[[Any], Any], parts: Any) -> Any:
    """The sum of `function` over the leading axis of `parts`, in float32."""
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    shapes = function.eval_shape(jax.tree.map(lambda x: x[0], parts))
    zeros = jax.tree.map(lambda s: varying_over(jnp.zeros(s.shape, sum_dtype(s)), varying_axes(s)), shapes)
    return lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, function(part)), None), zeros, parts)[0]
