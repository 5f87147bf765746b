"""Taps: what takes a part of a `ChunkLinear`'s weight gradient while a loss is differentiated."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping

import flax.errors
from flax import nnx
from jax import Array

from jsparse.chunks.products import Backward, pooled_linear
from jsparse.kernels.active_chunks import ActiveChunks

# By the `id` of a tap's mark. A tap cannot hold these itself: NNX would pass them through every transformation.
_EXPECTED: contextvars.ContextVar[Mapping[int, Mapping[str, Array]]] = contextvars.ContextVar("expected")


class Tap(nnx.Module):
    """Computes `x @ weight.T + bias` in a layer's place, with a backward rule of its own."""

    exact_dx = True
    mark: nnx.Variable | None = None
    """A differentiated scalar, so a transformation that replaces the parameters' tracers replaces it too."""

    def __call__(self, x: Array, weight: Array, bias: Array | None) -> Array:
        raise NotImplementedError

    def check_unchanged(self, weight: nnx.Param, bias: nnx.Param | None) -> None:
        """Refuse parameters that the loss has replaced. Inside or after a transformation, that cannot be told."""
        expected = {} if self.mark is None else _EXPECTED.get({}).get(id(self.mark.get_value()), {})
        for (name, array), param in zip(expected.items(), (weight, bias), strict=False):
            if param is None or param.get_value() is not array:
                raise ValueError(
                    f"the loss changes {name} before its ChunkLinear runs (a normalisation, a mask, a cast or "
                    "stop_gradient), and the compact gradient cannot follow that; change it outside the loss, or "
                    "make that layer an nnx.Linear"
                )


class Pool(nnx.Variable):
    """The gradient pool. All layers share one, and pass it on in the order in which they run."""


class PoolTap(Tap):
    """Sends one layer's dW and db to the pool."""

    def __init__(self, pool: Pool, chunks: ActiveChunks, backward: Backward) -> None:
        self.pool, self.backward, self.exact_dx = pool, nnx.static(backward), not backward.sparse_dx
        self.ids, self.table, self.layers = (nnx.Variable(array) for array in chunks)

    def __call__(self, x: Array, weight: Array, bias: Array | None) -> Array:
        chunks = ActiveChunks(self.ids[...], self.table[...], self.layers[...])
        y, pool = pooled_linear(x, weight, bias, chunks, self.pool.get_value(), self.backward)
        try:
            self.pool.set_value(pool)
        except flax.errors.TraceContextError:
            raise ValueError(
                "under sparse_value_and_grad, ChunkLinear cannot be called from a closure inside vmap, scan, "
                "checkpoint or jit; pass the layer or model as an argument of nnx.scan, nnx.remat or nnx.jit"
            ) from None
        return y


@contextlib.contextmanager
def expecting(parameters: Mapping[int, Mapping[str, Array]]) -> Iterator[None]:
    """Tell each tap, by the `id` of its mark, the weight and bias that its layer was given."""
    token = _EXPECTED.set(parameters)
    try:
        yield
    finally:
        _EXPECTED.reset(token)
