"""The compact gradient of an NNX model that is built on `ChunkLinear`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.chunks.layout import ChunkedLayer, ChunkLayout, Compact, Selection
from jsparse.chunks.matmul import Backward
from jsparse.kernels.array_types import sum_dtype, varying_axes, varying_over
from jsparse.layers.linear import ChunkLinear
from jsparse.layers.provenance import check_provenance, watched
from jsparse.layers.taps import Pool, PoolTap, Tap, expecting
from jsparse.names import named_leaves, replace_leaves

Leaves = dict[str, Array]
Sinks = TypeVar("Sinks")


def chunk_layout(model: nnx.Module, chunk_size: int) -> ChunkLayout:
    """Number the chunks of every `ChunkLinear` in `model`, in the order of their names."""
    layers = tuple(dict.fromkeys(layer for _, layer in chunk_layers(model)))
    if not layers:
        raise ValueError(f"{type(model).__name__} has no ChunkLinear layer, so there are no chunks to choose from")
    layout = ChunkLayout(layers, chunk_size)
    if shared := [name for name in layout.names if layout.names.count(name) > 1]:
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


def tapped_value_and_grad(
    loss_fn: Callable[[Any], Any],
    model: nnx.Module,
    covered: Sequence[str],
    sinks: Sinks,
    make_taps: Callable[[Sinks], Callable[[ChunkedLayer], Tap]],
    *,
    has_aux: bool,
) -> tuple[Any, dict[str, Array], Sinks]:
    """The value of `loss_fn(model)` with a tap in every `ChunkLinear`, and two gradients.

    The first is in the parameters that are not `covered`, by name. The second is in `sinks`: zeros that the taps are
    made with, and whose cotangents they fill. A gradient in a covered parameter that no tap sees is refused.
    """
    graph, params, *rest = nnx.split(model, nnx.Param, ...)
    dense = named_leaves(params)
    tapped_leaves = {name: dense.pop(name) for name in covered}
    names = {layer.weight: [name for name in layer.names if name in tapped_leaves] for _, layer in chunk_layers(model)}
    doubts: list[None] = []

    def run(dense: Leaves, tapped_leaves: Leaves, marks: Leaves, sinks: Sinks) -> tuple[Array, Any]:
        given, marks = jax.tree.map(lambda leaf: watched(lambda: doubts.append(None), leaf), (tapped_leaves, marks))
        tapped = nnx.merge(graph, replace_leaves(params, dense | given), *rest, copy=True)
        layers, tap_of = chunk_layers(tapped), make_taps(sinks)
        for module, layer in layers:
            tap = tap_of(layer)
            tap.had_bias = layer.bias is not None
            tap.mark, module.tap = nnx.data(nnx.Variable(marks[layer.weight])), nnx.data(tap)
        with expecting({id(mark): [given[name] for name in names[layer]] for layer, mark in marks.items()}):
            value = loss_fn(tapped)
        for module, _ in layers:
            del module.tap
        return value[0] if has_aux else value, (value, nnx.state(tapped, nnx.Not(nnx.Param)))

    marks = dict.fromkeys(names, jnp.zeros(()))
    loss, pull_back, (value, changed) = jax.vjp(run, dense, tapped_leaves, marks, sinks, has_aux=True)
    seed = jax.grad(lambda loss: loss)(loss)  # One, in the type of the loss, which must be a real scalar.
    dense_grads, _, _, sunk = pull_back(seed)
    if doubts:
        check_provenance(lambda seed: pull_back(seed)[:3], seed, names)
    nnx.update(model, changed)
    return value, dense_grads, sunk


def chunk_layers(model: nnx.Module) -> list[tuple[ChunkLinear, ChunkedLayer]]:
    """Each `ChunkLinear` of `model`, with the names and sizes of its parameters."""
    names = {id(v): ".".join(map(str, path)) for path, v in reversed(list(nnx.iter_graph(model)))}
    found = []
    for _, module in nnx.iter_modules(model):
        if isinstance(module, ChunkLinear):
            weight, shape = names[id(module.weight)], module.weight.shape
            if len(shape) != 2:
                raise ValueError(
                    f"{weight} has shape {list(shape)}: ChunkLinear layers stacked by nnx.vmap or nnx.scan cannot "
                    "train in chunks; keep them in an nnx.List"
                )
            found.append(
                (module, ChunkedLayer(weight, None if module.bias is None else names[id(module.bias)], *shape))
            )
    return found
