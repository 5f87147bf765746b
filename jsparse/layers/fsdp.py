"""Linear layers whose rows are divided among the replicas, and gathered only for as long as a product takes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.kernels.array_types import like_varying
from jsparse.layers.linear import Linear
from jsparse.names import named_leaves, replace_leaves
from jsparse.optim.muon import Matrix, strip_width
from jsparse.parallel.axis import Axis

_BY_ROW = "weight", "tap.sink"


class FSDPLinear(Linear):
    """Takes the product of the layer's own class with the whole weight, and gathers that again for dX.

    dW is reduce-scattered. No gather waits for an activation, so XLA can start it during the layer before.
    """

    replicas: Axis
    undivided: type[Linear]
    fusable = False

    def product(self, x: Array, bias: Array | None) -> Array:
        (graph, state), replicas = nnx.split(self), self.replicas

        def whole(state: Any) -> Any:
            rows = {name: leaf for name, leaf in named_leaves(state).items() if name in _BY_ROW}
            layer = nnx.merge(graph, replace_leaves(state, jax.tree.map(replicas.gather, rows)), copy=True)
            layer.__class__ = self.undivided  # type: ignore[assignment]
            return layer

        def without_tap(x: Array, state: Any) -> Array:
            (layer := whole(state)).tap = None
            return layer.product(x, None)

        y = whole(state).product(lax.stop_gradient(x), bias)
        return _with_dx(without_tap, *like_varying((y, x)), lax.stop_gradient(state))


def divide(layer: Linear, replicas: Axis) -> None:
    """From now on `layer` is given only a replica's rows of its weight."""
    layer.__class__, layer.replicas = _divided(type(layer)), replicas  # type: ignore[attr-defined]


def by_strips(matrix: Matrix, columns: int, replicas: Axis, dtype: DTypeLike, *, shards_cut_columns: bool) -> Matrix:
    """For Muon, on a window of `columns` whose rows are divided: each replica takes all rows of some strips."""
    width = strip_width(columns, matrix.strip)
    padding = -columns % (width * replicas.size)
    # Muon sizes the step of a strip by its width, and cannot know that zeros fill the last.
    real = np.minimum(columns - np.arange(columns) // width * width, width)

    def trade(rows: Array) -> Array:
        return lax.all_to_all(jnp.pad(rows, ((0, 0), (0, padding))), replicas.name, 1, 0, tiled=True)

    def trade_back(strips: Array) -> Array:
        rows = lax.all_to_all(strips.astype(dtype), replicas.name, 0, 1, tiled=True)[:, :columns]
        return rows * np.sqrt(real / width, dtype=np.float32)

    def gather(rows: Array) -> Array:
        return trade(matrix.gather(rows)) if shards_cut_columns else matrix.gather(trade(rows))

    def piece(strips: Array) -> Array:
        return matrix.piece(trade_back(strips)) if shards_cut_columns else trade_back(matrix.piece(strips))

    def gathered_columns(numbers: Array) -> Array:
        return replicas.own(jnp.pad(numbers, (0, padding)))

    return matrix._replace(strip=width, gather=gather, piece=piece, gathered_columns=gathered_columns)


@functools.cache
def _divided(kind: type[Linear]) -> type[Linear]:
    return type(f"Divided{kind.__name__}", (FSDPLinear, kind), {"undivided": kind})


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _with_dx(product: Callable[[Array, Any], Array], y: Array, x: Array, state: Any) -> Array:
    """`y`, which is `product(x, state)` of an `x` whose gradient was stopped."""
    return y


def _pull_back(product: Callable[[Array, Any], Array], saved: tuple[Array, Any], g: Array) -> tuple[Array, Array, None]:
    # Without the barrier XLA would keep what the forward pass gathered. It drops the product, and `x` with it.
    x, state = saved[0], lax.optimization_barrier(saved[1])
    return g, jax.vjp(lambda x: product(x, state), x)[1](g)[0], None


_with_dx.defvjp(lambda _, y, x, state: (y, (x, state)), _pull_back)
