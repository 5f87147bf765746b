"""Tokens sorted to their experts, and matmuls in which each row meets only its own expert's matrix.

The sorted rows lie in tiles of one height, and each tile belongs to one expert. There are enough tiles for any routing,
so no token is dropped. Rows of zeros fill the rest.
"""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsparse.kernels import dispatch
from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.kernels.choice import grouped_tiling
from jsparse.ops.fp8 import Quantized


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """A *choice* is one of a token's experts. The choices are numbered token after token."""

    owners: Array
    """int32 `[tiles]`: each tile's expert, in rising order. That of an unused tile is past the last."""
    sources: Array
    """int32 `[tiles, height]`: each row's choice. That of a row of zeros is past the last."""
    places: Array
    """int32 `[tokens, choices of a token]`: each choice's row, counted through all tiles."""
    backend: str = dataclasses.field(metadata={"static": True})
    """The back end that the tiles were laid out for."""

    @property
    def by_choice(self) -> "Routing":
        """The same routing, for an array that has a row for each choice in place of each token."""
        return dataclasses.replace(self, places=self.places.reshape(-1, 1))


def route(chosen: Array, experts: int, backend: str = "xla") -> Routing:
    """Lay out the tiles for the experts `[tokens, choices of a token]` that the tokens have `chosen`."""
    flat, count = chosen.ravel(), chosen.size
    tiles, height = grouped_tiling(backend, count, experts)
    numbers = jnp.arange(count, dtype=jnp.int32)
    ordered, order = lax.sort_key_val(*like_varying((flat, numbers)))
    sizes = jnp.sum(flat[:, None] == jnp.arange(experts), axis=0, dtype=jnp.int32)
    padding = -sizes % height
    rows = numbers + (jnp.cumsum(padding) - padding)[ordered]
    owners = jnp.sum(height * jnp.arange(tiles)[:, None] >= jnp.cumsum(sizes + padding), axis=1, dtype=jnp.int32)
    sources = jnp.full(tiles * height, count, jnp.int32).at[rows].set(order, unique_indices=True)
    places = jnp.zeros_like(numbers).at[order].set(rows, unique_indices=True)
    return Routing(owners, sources.reshape(tiles, height), places.reshape(chosen.shape), backend)


def spread(x: Array, routing: Routing) -> Array:
    """Copy each row of `x` `[tokens, ...]` to its experts: `[tiles, height, ...]`."""
    return _spread(*like_varying((x, routing)))


def collect(rows: Array, routing: Routing) -> Array:
    """Sum each token's `rows` `[tiles, height, ...]` into `[tokens, ...]`."""
    return _collect(*like_varying((rows, routing)))


@jax.custom_vjp
def _spread(x: Array, routing: Routing) -> Array:
    kernels = dispatch.backend("gather", None if routing.backend == "mosaic" else "xla")
    return kernels.take_rows(x, routing.sources // routing.places.shape[1])


@jax.custom_vjp
def _collect(rows: Array, routing: Routing) -> Array:
    own = rows.reshape(-1, *rows.shape[2:]).at[routing.places].get(mode="clip")
    return own.sum(axis=1, dtype=sum_dtype(rows)).astype(rows.dtype)


# Each is the other's transpose, so the backward pass gathers too, and needs no atomic sums.
_spread.defvjp(lambda x, routing: (_spread(x, routing), routing), lambda routing, g: (_collect(g, routing), None))
_collect.defvjp(lambda y, routing: (_collect(y, routing), routing), lambda routing, g: (_spread(g, routing), None))


def grouped_matmul(
    x: Array, weight: Array | Quantized, routing: Routing, experts: int, trained: tuple[Array, Array] | None = None
) -> Array:
    """Multiply each tile by its owner's matrix: `[tiles, height, in]`, `[experts * out, in]` -> `[tiles, height, out]`.

    `weight` gets no gradient. If `trained` is some columns of `x` and a sink `[experts * out, those columns]`, the
    sink's cotangent becomes those columns of dW. So `(x, weight)` gives the weight its whole gradient.
    """
    return _matmul(
        dispatch.kernel_module(routing.backend, "grouped"), experts, *like_varying((x, weight, routing.owners, trained))
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _matmul(
    kernels: ModuleType, experts: int, x: Array, weight: Array | Quantized, owners: Array, trained: Any
) -> Array:
    return kernels.matmul(x, *_with_scale(weight), owners, experts)


def _forward(kernels: ModuleType, experts: int, x: Array, *saved: Any) -> tuple[Array, tuple[Any, ...]]:
    return _matmul(kernels, experts, x, *saved), saved


def _backward(kernels: ModuleType, experts: int, saved: tuple[Any, ...], g: Array) -> tuple[Any, ...]:
    weight, owners, trained = saved
    # Without the barrier XLA would keep the matrices that the forward pass gathered.
    g, owners = lax.optimization_barrier((g, owners))
    dx = kernels.matmul(g, *_with_scale(weight), owners, experts, transposed=True)
    if trained is None:
        return dx, None, None, None
    columns, sink = trained
    # Nor may it put dW off, and keep every layer's `g`.
    dx, dw = lax.optimization_barrier((dx, kernels.weight_gradient(g, columns, owners, experts, sink.dtype)))
    return dx, None, None, (None, dw)


_matmul.defvjp(_forward, _backward)


def _with_scale(weight: Array | Quantized) -> tuple[Array, Array | None]:
    return (weight.values, weight.scale) if isinstance(weight, Quantized) else (weight, None)
