"""The squares of the layers' input columns, by which Muon scales its steps.

They are summed over the tokens, and leave the backward pass like a gradient.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jsparse.kernels.array_types import like_varying
from jsparse.layers.stacks import Stacks
from jsparse.optim.muon import Matrix
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split

GROUPS = 32
"""A layer sums its tokens in this many groups, which fills a GPU. The groups of all layers are then added at once."""


def squares_sink(weight: Array, columns: int) -> Array:
    """Return zeros `[GROUPS, columns]` to differentiate in, for each layer that `weight` holds."""
    return jnp.zeros_like(weight, jnp.float32, (*weight.shape[:-2], GROUPS, columns))


class RealTokens(nnx.Variable):
    """Marks the tokens `[batch, tokens]` that are no padding. Whoever cuts a layer's input must cut this too."""


class InputMeter(nnx.Module):
    """The cotangent of `sink` becomes the squares of a layer's input, summed over each group of tokens.

    Only the tokens that are true in `real` count, or all of them if that is `None`.
    """

    exact_dx = True
    keeps_input = True

    def __init__(self, sink: Array, real: Array | None) -> None:
        self.squares = nnx.Variable(sink)
        self.real = None if real is None else RealTokens(jnp.broadcast_to(real, sink.shape[:-2] + real.shape))

    def __call__(self, y: Any, x: Array) -> Any:
        """Return `y`, which the layer has made of `x` `[..., columns]`."""
        squares = jnp.square(lax.stop_gradient(x).astype(jnp.float32))
        if self.real is not None:
            squares = jnp.where(self.real[...][..., None], squares, 0)
        squares = squares.reshape(-1, x.shape[-1])
        squares = jnp.pad(squares, ((0, -len(squares) % GROUPS), (0, 0)))
        return _observed(*like_varying((y, squares.reshape(GROUPS, -1, x.shape[-1]).sum(axis=1), self.squares[...])))


@jax.custom_vjp
def _observed(y: Any, squares: Array, sink: Array) -> Any:
    return y


def _backward(squares: Array, g: Any) -> tuple[Any, None, Array]:
    # Without the barrier XLA may put the sums off to the end of the pass, and keep every layer's input until then.
    g, squares = lax.optimization_barrier((g, squares))
    return g, None, squares


_observed.defvjp(lambda y, squares, sink: (y, squares), _backward)


class InputScaling:
    """Lays the squares of all layers out in one vector, which is the same on every mesh, and with any `stacks`.

    `columns` gives the number of input columns that train in each scaled matrix, before `splits` cut it. `order` is
    that of `Stacks.places`.
    """

    def __init__(
        self, columns: Mapping[str, int], splits: Mapping[str, Split], axis: Axis, stacks: Stacks, order: Any = list
    ) -> None:
        self.columns, self.axis, self.stacks = dict(columns), axis, stacks
        self.places = stacks.places(columns, order)
        self.cut = {name for name in columns if name in splits and splits[name].dim == 1}

    def placed(self, matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
        """Tell the scaled ones of `matrices` their places in the vector."""
        return {name: matrix._replace(inputs=self.places.get(name)) for name, matrix in matrices.items()}

    def for_optimizer(self, squares: Mapping[str, Array]) -> dict[str, Array]:
        """Return the further arguments of the optimizer's `update`."""
        return {"input_squares": self._vector(squares)} if self.columns else {}

    def _vector(self, squares: Mapping[str, Array]) -> Array:
        """Assemble the whole model's vector from the cotangents of one shard's `squares_sink`s."""
        if self.stacks.blocks:
            by_group = [squares[name].swapaxes(0, -2).reshape(GROUPS, -1) for name in self.columns]
            sums = jnp.concatenate(by_group, axis=1).sum(axis=0)
            return sums[np.argsort(np.concatenate([places.ravel() for places in self.places.values()]))]
        own = jnp.concatenate([squares[name] for name in self.columns], axis=1).sum(axis=0)
        by_shard = self.axis.stack(own)
        if self.axis.size == 1:
            return by_shard[0]
        places = np.arange(by_shard.size).reshape(by_shard.shape)
        layers = np.split(places, np.cumsum([squares[name].shape[1] for name in self.columns])[:-1], axis=1)
        # Shards that do not cut a layer's columns all saw the same input.
        wanted = [p.ravel() if name in self.cut else p[0] for name, p in zip(self.columns, layers, strict=True)]
        return by_shard.ravel()[np.concatenate(wanted)]
