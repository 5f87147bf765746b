"""Taps take a part of a `ChunkLinear`'s weight gradient while a loss is differentiated."""

import contextvars
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.chunks.layout import ChunkedLayer
from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.layers.formats import WeightFormat
from jsparse.layers.linear import ChunkLinear
from jsparse.layers.provenance import changed_in_loss, check_provenance, watched, witnessed
from jsparse.names import dotted, named_leaves, replace_leaves
from jsparse.ops.fp8 import FP8Activation, unquantized

Leaves = dict[str, Array]
Sinks = TypeVar("Sinks")

# The parameters that each tap covers, as its layer was given them, by the `id` of the tap's mark. A tap cannot hold
# these itself: NNX would pass them through every transformation.
_EXPECTED: contextvars.ContextVar[Mapping[int, Sequence[Array]]] = contextvars.ContextVar("expected")


class Tap(nnx.Module):
    """Computes `x @ weight.T + bias` in a layer's place, with a backward rule of its own."""

    exact_dx = True
    keeps_input = True
    mark: nnx.Variable | None = None
    """A differentiated scalar, so a transformation that replaces the parameters' tracers replaces it too."""
    covers_bias = False
    """Whether the tap takes the bias's gradient too, if there is a bias."""
    had_bias = True

    def __call__(self, x: Array, weight: Any, bias: Array | None, weight_format: WeightFormat) -> Array:
        raise NotImplementedError

    def witness(self, y: Array, weight: Array, bias: Array | None) -> Array:
        """Return the tap's result `y`. The backward pass checks parameters that are not plainly the layer's own."""
        if self.mark is None:
            return y
        if self.covers_bias and bias is not None and not self.had_bias:
            raise changed_in_loss("a bias from None")
        mark = self.mark.get_value()
        used = (weight, bias) if self.covers_bias and bias is not None else (weight,)
        if [*map(id, used)] == [*map(id, _EXPECTED.get({}).get(id(mark), ()))]:
            return y
        return witnessed(y, (mark, *used))


def tapped_value_and_grad(
    loss_fn: Callable[[Any], Any],
    model: nnx.Module,
    covered: Collection[str],
    sinks: Sinks,
    make_taps: Callable[[Sinks], Callable[[ChunkedLayer], Tap]],
    *,
    has_aux: bool,
    checked: bool = True,
) -> tuple[Any, dict[str, Array], Sinks]:
    """Compute `loss_fn(model)` with a tap in every `ChunkLinear`, and two gradients.

    The first is in the parameters that are not `covered`, by name. The second is in `sinks`: zeros that the taps are
    made with, and whose cotangents they fill. If `checked`, a gradient in a covered parameter that no tap sees is
    refused. A model that is known to read its weights only in their layers needs no check, and may hold stacks.
    """
    graph, params, *rest = nnx.split(model, nnx.Param, ...)
    dense = named_leaves(params)
    tapped_leaves = {name: dense[name] for name in covered if checked}
    dense = {name: leaf for name, leaf in dense.items() if name not in covered}
    watched_layers = chunk_layers(model) if checked else []
    names = {layer.weight: [name for name in layer.names if name in tapped_leaves] for _, layer in watched_layers}
    doubts: list[None] = []

    def run(dense: Leaves, tapped_leaves: Leaves, marks: Leaves, sinks: Sinks) -> tuple[Array, Any]:
        given, marks = jax.tree.map(lambda leaf: watched(lambda: doubts.append(None), leaf), (tapped_leaves, marks))
        tapped = nnx.merge(graph, replace_leaves(params, dense | given), *rest, copy=True)
        layers, tap_of = chunk_layers(tapped, stacks=not checked), make_taps(sinks)
        for module, layer in layers:
            tap = tap_of(layer)
            tap.had_bias = layer.bias is not None
            tap.mark = nnx.data(nnx.Variable(marks[layer.weight]) if checked else None)
            module.tap = nnx.data(tap)
        token = _EXPECTED.set({id(mark): [given[name] for name in names[layer]] for layer, mark in marks.items()})
        try:
            value = loss_fn(tapped)
        finally:
            _EXPECTED.reset(token)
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


def chunk_layers(model: nnx.Module, *, stacks: bool = False) -> list[tuple[ChunkLinear, ChunkedLayer]]:
    """List each `ChunkLinear` of `model`, with the names and sizes of its parameters. `stacks` allows those."""
    names = {id(v): dotted(*path) for path, v in reversed(list(nnx.iter_graph(model)))}
    found = []
    for _, module in nnx.iter_modules(model):
        if isinstance(module, ChunkLinear):
            weight, shape = names[id(module.weight)], module.weight.shape
            if len(shape) != 2 and not stacks:
                raise ValueError(
                    f"{weight} has shape {list(shape)}: ChunkLinear layers stacked by nnx.vmap or nnx.scan cannot "
                    "train in chunks; keep them in an nnx.List"
                )
            bias = None if module.bias is None else names[id(module.bias)]
            found.append((module, ChunkedLayer(weight, bias, *shape[-2:])))
    return found


def with_narrow_gradient(y: Array | FP8Activation, narrow: Array, sink: Array) -> Any:
    """Return `y` `[..., out]`. The cotangent of `sink` `[out, k]` becomes `dy.T @ narrow`, for `narrow` `[..., k]`."""
    return _observed(*like_varying((y, narrow, sink)))


@jax.custom_vjp
def _observed(y: Any, narrow: Array, sink: Array) -> Any:
    return y


def _backward(saved: tuple[Array, Array], g: Any) -> tuple[Any, None, Array]:
    (narrow, sink), dy = saved, unquantized(g)
    dtype = dy.dtype if dy.dtype == sink.dtype else sum_dtype(dy)
    gradient = jnp.einsum("...o,...r->or", dy, narrow, preferred_element_type=dtype)
    # Without the barrier XLA may put this off to the end of the pass, and keep every layer's `g` until then.
    g, gradient = jax.lax.optimization_barrier((g, gradient.astype(sink.dtype)))
    return g, None, gradient


_observed.defvjp(lambda y, narrow, sink: (y, (narrow, sink)), _backward)
