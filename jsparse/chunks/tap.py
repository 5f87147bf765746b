"""What ties a `ChunkLinear` to the gradient pool while `sparse_value_and_grad` runs."""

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


class Pool(nnx.Variable):
    """The gradient pool. All layers share one, and pass it on in the order in which they run."""


class Tap(nnx.Module):
    """Sends one layer's dW and db to the pool.

    `mark` is a differentiated scalar, so a transformation that replaces the parameters' tracers replaces it too.
    """

    def __init__(self, pool: Pool, chunks: ActiveChunks, backward: Backward, mark: Array) -> None:
        self.pool, self.backward, self.mark = pool, nnx.static(backward), nnx.Variable(mark)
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

    def check_unchanged(self, weight: nnx.Param, bias: nnx.Param | None) -> None:
        """Refuse parameters that the loss has replaced. Inside or after a transformation, that cannot be told."""
        expected = _EXPECTED.get({}).get(id(self.mark.get_value()), {})
        for (name, array), param in zip(expected.items(), (weight, bias), strict=False):
            if param is None or param.get_value() is not array:
                raise ValueError(
                    f"the loss changes {name} before its ChunkLinear runs (a normalisation, a mask, a cast or "
                    "stop_gradient), and the compact gradient cannot follow that; change it outside the loss, or "
                    "make that layer an nnx.Linear"
                )


@contextlib.contextmanager
def expecting(parameters: Mapping[int, Mapping[str, Array]]) -> Iterator[None]:
    """Tell each tap, by the `id` of its mark, the weight and bias that its layer was given."""
    token = _EXPECTED.set(parameters)
    try:
        yield
    finally:
        _EXPECTED.reset(token)
