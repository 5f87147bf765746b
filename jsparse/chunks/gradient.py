"""The compact gradient of an NNX model that is built on `ChunkLinear`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jsparse.chunks.layer import ChunkLinear
from jsparse.chunks.layout import ChunkedLayer, ChunkLayout, Compact, Selection
from jsparse.chunks.products import Backward
from jsparse.chunks.tap import Pool, Tap, expecting
from jsparse.kernels.dtypes import sum_dtype
from jsparse.kernels.varying import varying_axes, varying_over
from jsparse.names import named_leaves, replace_leaves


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
    gradient for `chunked_adam`. State other than parameters, such as batch statistics, is updated in `model`.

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
        graph, params, *rest = nnx.split(model, nnx.Param, ...)
        dense = named_leaves(params)
        chunked = {name: dense.pop(name) for name in layout.names}
        backward = Backward(layout.chunk_size, sparse_dx, implementation)

        def run(dense: dict[str, Array], chunked: dict[str, Array], pool: Array) -> tuple[Array, Any]:
            guarded = {name: _layer_only(name, leaf) for name, leaf in chunked.items()}
            tapped = nnx.merge(graph, replace_leaves(params, dense | guarded), *rest, copy=True)
            layers, shared = chunk_layers(tapped), Pool(varying_over(pool, varying_axes(inputs)))
            marks = {layer: chunked[layer.weight][0, 0] for layer in layout.layers}
            for module, layer in layers:
                chunks = selection.of_layers(layout.layers.index(layer))
                module.tap = nnx.data(Tap(shared, chunks, backward, marks[layer]))
            with expecting({id(mark): {name: guarded[name] for name in layer.names} for layer, mark in marks.items()}):
                value = loss_fn(tapped, *args, **kwargs)
            for module, _ in layers:
                del module.tap
            return value[0] if has_aux else value, (value, nnx.state(tapped, nnx.Not(nnx.Param)))

        # Under `shard_map`, JAX then sums the pool over the same mesh axes as it would the weights' own gradients.
        inputs = [leaf for leaf in jax.tree.leaves((dense, rest, args, kwargs)) if isinstance(leaf, Array)]
        pool = jnp.zeros(selection.pool_shape, sum_dtype(*chunked.values()))
        pool = varying_over(pool, varying_axes((chunked, selection)))
        (dense_grads, _, pool), (value, changed) = jax.grad(run, (0, 1, 2), has_aux=True)(dense, chunked, pool)
        nnx.update(model, changed)
        return value, Compact(dense_grads, pool)

    return value_and_grad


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


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer_only(name: str, leaf: Array) -> Array:
    """`leaf`, refusing any gradient: the layer sends its own to the pool, and another would be lost."""
    return leaf


def _refuse_gradient(name: str, _: None, cotangent: Any) -> tuple[None]:
    if not isinstance(cotangent, SymbolicZero):
        raise ValueError(
            f"the loss uses {name} outside its ChunkLinear (a tied weight, or a penalty), and the compact gradient "
            "cannot hold that part; make that layer an nnx.Linear, or use weight_decay"
        )
    return (None,)


_layer_only.defvjp(lambda name, leaf: (leaf.value, None), _refuse_gradient, symbolic_zeros=True)
