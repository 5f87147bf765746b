"""Taps: what takes a part of a `ChunkLinear`'s weight gradient while a loss is differentiated."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence

import flax.errors
from flax import nnx
from jax import Array

from jsparse.chunks.matmul import Backward, pooled_linear
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.layers.provenance import changed, witnessed

# By the `id` of a tap's mark. A tap cannot hold these itself: NNX would pass them through every transformation.
_EXPECTED: contextvars.ContextVar[Mapping[int, Sequence[Array]]] = contextvars.ContextVar("expected")


class Tap(nnx.Module):
    """Computes `x @ weight.T + bias` in a layer's place, with a backward rule of its own."""

    exact_dx = True
    mark: nnx.Variable | None = None
    """A differentiated scalar, so a transformation that replaces the parameters' tracers replaces it too."""
    covers_bias = False
    """Whether the tap takes the bias's gradient too, if there is a bias."""
    had_bias = True

    def __call__(self, x: Array, weight: Array, bias: Array | None, *, fp8: bool) -> Array:
        raise NotImplementedError

    def witness(self, y: Array, weight: Array, bias: Array | None) -> Array:
        """`y`, the tap's result. Unless the parameters are plainly the layer's own, the backward pass checks them."""
        if self.mark is None:
            return y
        if self.covers_bias and bias is not None and not self.had_bias:
            raise changed("a bias from None")
        mark, used = self.mark.get_value(), (weight, bias) if self.covers_bias and bias is not None else (weight,)
        if [*map(id, used)] == [*map(id, _EXPECTED.get({}).get(id(mark), ()))]:
            return y
        return witnessed(y, (mark, *used))


class Pool(nnx.Variable):
    """The gradient pool. All layers share one, and pass it on in the order in which they run."""


class PoolTap(Tap):
    """Sends one layer's dW and db to the pool."""

    covers_bias = True

    def __init__(self, pool: Pool, chunks: ActiveChunks, backward: Backward) -> None:
        self.pool, self.backward, self.exact_dx = pool, nnx.static(backward), not backward.sparse_dx
        self.ids, self.table, self.layers = (nnx.Variable(array) for array in chunks)

    def __call__(self, x: Array, weight: Array, bias: Array | None, *, fp8: bool) -> Array:
        chunks = ActiveChunks(self.ids[...], self.table[...], self.layers[...])
        y, pool = pooled_linear(x, weight, bias, chunks, self.pool.get_value(), self.backward._replace(fp8=fp8))
        try:
            self.pool.set_value(pool)
        except flax.errors.TraceContextError:
            raise ValueError(
                "under sparse_value_and_grad, ChunkLinear cannot be called from a closure inside vmap, scan, "
                "checkpoint or jit; pass the layer or model as an argument of nnx.scan, nnx.remat or nnx.jit"
            ) from None
        return y


@contextlib.contextmanager
def expecting(parameters: Mapping[int, Sequence[Array]]) -> Iterator[None]:
    """Tell each tap, by the `id` of its mark, the parameters that it covers, as its layer was given them."""
    token = _EXPECTED.set(parameters)
    try:
        yield
    finally:
        _EXPECTED.reset(token)
