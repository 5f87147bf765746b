"""The gradient of some chunks of a model's `ChunkLinear` layers, and a cheap probe of all the chunks."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.chunks.layout import ChunkedLayer, ChunkLayout, Compact, Selection
from jsparse.chunks.matmul import Backward, pooled_linear
from jsparse.kernels.array_types import sum_dtype, varying_axes, varying_over
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.layers.formats import WeightFormat
from jsparse.layers.taps import Tap, chunk_layers, tapped_value_and_grad, with_narrow_gradient
from jsparse.names import named_leaves
from jsparse.ops.fp8 import unquantized
from jsparse.ops.linear import linear


def chunk_layout(model: nnx.Module, chunk_size: int) -> ChunkLayout:
    """Number the chunks of every `ChunkLinear` in `model`, in the order of their names."""
    layers = tuple(dict.fromkeys(layer for _, layer in chunk_layers(model)))
    if not layers:
        raise ValueError(f"{type(model).__name__} has no ChunkLinear layer, so there are no chunks to choose from")
    layout = ChunkLayout(layers, chunk_size)
    shared = [name for name in layout.names if layout.names.count(name) > 1]
    if shared:
        raise ValueError(f"two ChunkLinear layers share {shared[0]} and not their other parameter; share the layer")
    return layout


def sparse_value_and_grad(
    loss_fn: Callable[..., Any], *, has_aux: bool = False, sparse_dx: bool = False, implementation: str | None = None
) -> Callable[..., tuple[Any, Compact]]:
    """Like `nnx.value_and_grad`, with gradients for the selected chunks only. No full-size dW is ever made.

    For `loss_fn(model, *args)` the result is called as `(model, selection, *args)`. It gives the value and a `Compact`
    gradient for `chunked` or `chunked_adam`. Other state, such as batch statistics, is updated in `model`.

    A layer may run several times, under `nnx.remat`, or under `nnx.scan` with the model carried or broadcast. `vmap`,
    layers stacked along a leading axis, a second derivative, and changing a `ChunkLinear`'s weight in the loss or using
    it outside that layer raise `ValueError`.
    """

    def value_and_grad(model: nnx.Module, selection: Selection, *args: Any, **kwargs: Any) -> tuple[Any, Compact]:
        if not isinstance(selection, Selection):
            raise ValueError(f"the argument after the model must be a Selection, not {type(selection).__name__}")
        layout = selection.layout
        if chunk_layout(model, layout.chunk_size) != layout:
            raise ValueError("the selection was made for another model; build it on chunk_layout(model, chunk_size)")
        _, params, *rest = nnx.split(model, nnx.Param, ...)
        leaves, backward = named_leaves(params), Backward(layout.chunk_size, sparse_dx, implementation)
        chunked = [leaves[name] for name in layout.names]
        # Under `shard_map`, JAX then sums the pool over the same mesh axes as it would the weights' own gradients.
        pool = varying_over(jnp.zeros(selection.pool_shape, sum_dtype(*chunked)), varying_axes((chunked, selection)))
        others = [leaf for name, leaf in leaves.items() if name not in layout.names]
        inputs = [leaf for leaf in jax.tree.leaves((others, rest, args, kwargs)) if isinstance(leaf, Array)]

        def make_taps(pool: Array) -> Callable[[ChunkedLayer], Tap]:
            shared = Pool(varying_over(pool, varying_axes(inputs)))
            return lambda layer: PoolTap(shared, selection.of_layers(layout.layers.index(layer)), backward)

        value, dense, pool = tapped_value_and_grad(
            lambda tapped: loss_fn(tapped, *args, **kwargs), model, layout.names, pool, make_taps, has_aux=has_aux
        )
        return value, Compact(dense, pool)

    return value_and_grad


class Pool(nnx.Variable):
    """The gradient pool. All layers share one, and pass it on in the order in which they run."""


class PoolTap(Tap):
    """Sends one layer's dW and db to the pool."""

    covers_bias = True

    def __init__(self, pool: Pool, chunks: ActiveChunks, backward: Backward) -> None:
        self.pool, self.backward, self.exact_dx = pool, nnx.static(backward), not backward.sparse_dx
        self.ids, self.table, self.layers = (nnx.Variable(array) for array in chunks)

    def __call__(self, x: Array, weight: Any, bias: Array | None, weight_format: WeightFormat) -> Array:
        chunks = ActiveChunks(self.ids[...], self.table[...], self.layers[...])
        backward = self.backward._replace(fp8=weight_format.fp8_matmul)
        y, pool = pooled_linear(x, weight, bias, chunks, self.pool.get_value(), backward)
        try:
            self.pool.set_value(pool)
        except flax.errors.TraceContextError:
            raise ValueError(
                "under sparse_value_and_grad, ChunkLinear cannot be called from a closure inside vmap, scan, "
                "checkpoint or jit; pass the layer or model as an argument of nnx.scan, nnx.remat or nnx.jit"
            ) from None
        return y


def project_gradients(
    loss_fn: Callable[[nnx.Module], Array], model: nnx.Module, layout: ChunkLayout, directions: Sequence[Array]
) -> list[Array]:
    """Compute `dW @ directions[i].T` `[out, rank]` for each layer of `layout`, as `g.T @ (x @ directions[i].T)`.

    That costs a backward pass without dW. `directions[i]` is `[rank, in]`.
    If they are random signs, a row's mean square estimates that of dW times `in`.
    """

    def run(projections: list[Array]) -> Array:
        probed = nnx.clone(model)
        for module, layer in chunk_layers(probed):
            place = layout.layers.index(layer)
            module.tap = nnx.data(_Probe(directions[place], projections[place]))
        return loss_fn(probed)

    leaves = named_leaves(nnx.state(model, nnx.Param))
    weights = [leaves[layer.weight] for layer in layout.layers]
    return jax.grad(run)([jnp.zeros_like(w, jnp.float32, (len(w), len(directions[0]))) for w in weights])


class _Probe(Tap):
    def __init__(self, directions: Array, projection: Array) -> None:
        self.directions, self.projection = nnx.Variable(directions), nnx.Variable(projection)

    def __call__(self, x: Array, weight: Any, bias: Array | None, weight_format: WeightFormat) -> Array:
        narrow = linear(jax.lax.stop_gradient(unquantized(x)), self.directions[...], None)
        return with_narrow_gradient(weight_format.matmul(x, weight, bias), narrow, self.projection[...])
