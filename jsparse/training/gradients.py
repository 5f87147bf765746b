"""The loss of a batch and its gradient, summed over micro-batches and data replicas."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jsparse.chunks.gradient import sparse_value_and_grad
from jsparse.chunks.layout import ChunkLayout, Selection
from jsparse.chunks.probe import project_gradients
from jsparse.config.training import Execution
from jsparse.data.batches import Batch
from jsparse.kernels.dtypes import sum_dtype
from jsparse.kernels.varying import varying_axes, varying_over
from jsparse.models.dropout import fold_each
from jsparse.models.gpt import GPT
from jsparse.names import replace_leaves
from jsparse.parallel.axis import Axis
from jsparse.training.state import Weights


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
    frozen: frozenset[str]

    def bind(self, weights: Weights) -> GPT:
        graph, params = nnx.split(self.model)
        return nnx.merge(graph, replace_leaves(params, weights))

    def total_loss(self, weights: Weights, batch: Batch) -> tuple[Array, Array]:
        """The loss without dropout, summed over the targets of `batch`, and their number."""
        model = self.bind(self.data.vary(weights))
        losses = lax.map(lambda b: model.loss(*b), self._cut(tuple(batch)))
        return self.data.sum(losses.sum()), self.count_targets(batch)

    def gradient(self, weights: Weights, batch: Batch, key: Array, selection: Selection | None) -> tuple[Array, Any]:
        """The mean loss, and its gradient in what is not frozen: `Compact` with a selection, else by name."""
        weights = self.data.vary(weights)

        def trained(leaves: Weights) -> Weights:
            return {name: leaf for name, leaf in leaves.items() if name not in self.frozen}

        def differentiate(loss: Callable[[Any], Array]) -> tuple[Array, Any]:
            if selection is None:
                return jax.value_and_grad(lambda some: loss(self.bind(weights | some)))(trained(weights))
            compute = sparse_value_and_grad(loss, sparse_dx=self.sparse_dx, implementation=self.execution.backend)
            value, grads = compute(self.bind(weights), selection)
            return value, grads._replace(dense=trained(grads.dense))  # What is dropped here is never computed.

        return self._summed(differentiate, batch, key)

    def project(
        self, weights: Weights, batch: Batch, key: Array, layout: ChunkLayout, directions: Sequence[Array]
    ) -> list[Array]:
        """The gradient of each of the layout's weights, times its `directions`."""
        weights = self.data.vary(weights)
        return self._summed(lambda loss: project_gradients(loss, self.bind(weights), layout, directions), batch, key)

    def _summed(self, linear_in: Callable[[Callable[[Any], Array]], Any], batch: Batch, key: Array) -> Any:
        """`linear_in(loss)` for the mean loss of the whole batch, as a sum over its parts.

        Replicas exchange their sums once, after the last micro-batch, in float32.
        """
        rows, n_targets = len(batch.inputs), jnp.maximum(self.count_targets(batch), 1)
        remat = self.execution.remat

        def of_part(part: _MicroBatch) -> Any:
            return linear_in(lambda model: model.loss(*part[:2], dropout_keys=part.keys, remat=remat) / n_targets)

        keys = fold_each(key, self.data.index() * rows + jnp.arange(rows))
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
