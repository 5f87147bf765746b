"""The squares of a layer's input columns, summed over the tokens. They leave the backward pass like a gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jsparse.kernels.array_types import like_varying

GROUPS = 32
"""A layer sums its tokens in this many groups, which fills a GPU. The groups of all layers are then added at once."""


def squares_sink(weight: Array, columns: int) -> Array:
    """Zeros `[GROUPS, columns]` to differentiate in, for the layer that has `weight`."""
    return jnp.zeros_like(weight, jnp.float32, (GROUPS, columns))


class InputMeter(nnx.Module):
    """The cotangent of `sink` becomes the squares of a layer's input, summed over each group of tokens.

    Only the tokens that are true in `real` count, or all of them if that is `None`.
    """

    def __init__(self, sink: Array, real: Array | None) -> None:
        self.sink, self.real = nnx.Variable(sink), None if real is None else nnx.Variable(real)

    def __call__(self, y: Any, x: Array) -> Any:
        """Returns `y`, which the layer has made of `x` `[..., columns]`."""
        squares = jnp.square(lax.stop_gradient(x).astype(jnp.float32))
        if self.real is not None:
            squares = jnp.where(self.real[...][..., None], squares, 0)
        squares = squares.reshape(-1, x.shape[-1])
        squares = jnp.pad(squares, ((0, -len(squares) % GROUPS), (0, 0)))
        return _observed(*like_varying((y, squares.reshape(GROUPS, -1, x.shape[-1]).sum(axis=1), self.sink[...])))


@jax.custom_vjp
def _observed(y: Any, squares: Array, sink: Array) -> Any:
    return y


def _backward(squares: Array, g: Any) -> tuple[Any, None, Array]:
    # Without the barrier XLA may put the sums off to the end of the pass, and keep every layer's input until then.
    g, squares = lax.optimization_barrier((g, squares))
    return g, None, squares


_observed.defvjp(lambda y, squares, sink: (y, squares), _backward)
