"""The loss of a batch and its gradient, summed over micro-batches and data replicas."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jsparse.config.training import Execution
from jsparse.kernels.array_types import sum_dtype, varying_axes, varying_over
from jsparse.models.dropout import fold_each
from jsparse.names import named_leaves, replace_leaves
from jsparse.parallel.axis import Axis
from jsparse.tasks.task import Task
from jsparse.training.model_info import ModelInfo
from jsparse.training.state import TrainState, Weights


class Aux(NamedTuple):
    """What a forward pass gives beside the loss."""

    changes: Weights
    """How much the model's variables changed."""
    metrics: dict[str, Array]
    """The task's metrics, as means over the targets."""


Loss = Callable[[Any], tuple[Array, Aux]]
Bind = Callable[[Weights], Any]
Differentiate = Callable[[Loss, Bind, Weights, Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Objective:
    """A task's mean loss as a function of named weights."""

    task: Task
    model_info: ModelInfo
    data: Axis
    execution: Execution

    def bind(self, weights: Weights, key: Array | None = None) -> Any:
        """Return the model with these weights. Its own random streams, if it has any, begin anew from `key`."""
        graph, streams, *rest = nnx.split(self.model_info.model, nnx.RngState, ...)

        def restarted(index: int, leaf: Any) -> Array:
            if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jnp.zeros(leaf.shape, leaf.dtype)
            return jax.random.split(jax.random.fold_in(jax.random.key(0) if key is None else key, index), leaf.shape)

        fresh = {name: restarted(i, leaf) for i, (name, leaf) in enumerate(named_leaves(streams).items())}
        return nnx.merge(graph, replace_leaves(streams, fresh), *(replace_leaves(state, weights) for state in rest))

    def losses(self, weights: Weights, batch: Any) -> tuple[Array, dict[str, Array], Array]:
        """Return the whole batch's token losses as one vector, the sums of loss and metrics, and the target count."""
        weights = self._local(weights)
        batch = self._prepared(weights, batch)
        own, metrics = lax.map(lambda part: self.task.losses(self.bind(weights), part), self._parts(batch))
        losses = self.data.stack(own).ravel()
        sums = {name: self.data.sum(values.sum()) for name, values in metrics.items()}
        return losses, {"loss": losses.sum(), **sums}, self.count_targets(batch)

    def summed(self, differentiate: Differentiate, state: TrainState, batch: Any) -> Any:
        """Sum `differentiate(loss, bind, weights, part)`, which must be linear in `loss`, over the parts of the batch.

        Replicas exchange their sums once, after the last micro-batch, in float32. Only the gradient of an FSDP layer
        is exchanged at once, as no replica could hold all of them.
        """
        key, rows = state.step_keys().dropout, len(jax.tree.leaves(batch)[0])
        n_targets = jnp.maximum(self.count_targets(batch), 1)
        weights, share = self._local(state.weights), 1 / (self.execution.passes * self.data.size)

        def of_part(part_and_keys: tuple[Any, Array]) -> Any:
            part, keys = part_and_keys

            def loss(model: Any) -> tuple[Array, Aux]:
                before = self._variables(model)
                total, metrics = self.task.loss(model, part, keys, remat=self.execution.recomputes)
                after = self._variables(model)
                changes = {name: share * (after[name] - old) for name, old in before.items() if after[name] is not old}
                return total / n_targets, Aux(changes, {name: value / n_targets for name, value in metrics.items()})

            return differentiate(loss, lambda some: self.bind(some, keys[0]), weights, part)

        parts = (
            self._prepared(weights, jax.tree.map(jnp.asarray, batch)),
            fold_each(key, self.data.index() * rows + jnp.arange(rows)),
        )
        result = of_part(parts) if self.execution.passes == 1 else _sum_over(of_part, self._parts(parts))
        return self._over_replicas(jax.tree.map(lambda x: x.astype(sum_dtype(x)), result))

    def count_targets(self, batch: Any) -> Array:
        return self.data.sum(self.task.count(batch))

    def _prepared(self, weights: Weights, batch: Any) -> Any:
        def total(function: Callable[[Any, Any], Array]) -> Array:
            return self.data.sum(lax.map(lambda part: function(self.bind(weights), part), self._parts(batch)).sum(0))

        return self.task.prepared(batch, total)

    def _local(self, weights: Weights) -> Weights:
        tables = sorted(self.model_info.fsdp_tables)  # A set has another order in each process.
        return self.data.vary(weights) | {name: self.data.gather(weights[name]) for name in tables}

    def _over_replicas(self, result: Any) -> Any:
        """The gradient of an FSDP weight, which is known by its name, stays shared out."""
        leaves, structure = jax.tree.flatten_with_path(result)
        named = [(jax.tree_util.keystr(path[-1:], simple=True), x) for path, x in leaves]
        whole = iter(self.data.sum([x for name, x in named if name not in self.model_info.fsdp_weights]))

        def total(name: str, x: Array) -> Array:
            if name in self.model_info.fsdp_tables:
                return self.data.scatter(x)
            return x if name in self.model_info.fsdp_layers else next(whole)

        return jax.tree.unflatten(structure, [total(name, x) for name, x in named])

    def _variables(self, model: Any) -> Weights:
        leaves = named_leaves(nnx.state(model)) if self.model_info.variables else {}
        return {n: leaves[n] for n in self.model_info.variables if jnp.issubdtype(leaves[n].dtype, jnp.number)}

    def _parts(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: x.reshape(self.execution.passes, -1, *x.shape[1:]), tree)


def _sum_over(function: Callable[[Any], Any], parts: Any) -> Any:
    """Sum `function` over the leading axis of `parts`, in float32."""
    function = jax.jit(function)  # Traced once, for its shapes and for the loop.
    shapes = function.eval_shape(jax.tree.map(lambda x: x[0], parts))
    zeros = jax.tree.map(lambda s: varying_over(jnp.zeros(s.shape, sum_dtype(s)), varying_axes(s)), shapes)
    return lax.scan(lambda total, part: (jax.tree.map(jnp.add, total, function(part)), None), zeros, parts)[0]
