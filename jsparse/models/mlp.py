"""A multilayer perceptron."""

import itertools
from collections.abc import Callable, Sequence

from flax import nnx
from jax import Array

from jsparse.layers.linear import ChunkLinear
from jsparse.ops.activations import gelu


class MLP(nnx.Module):
    """Linear layers of the given `widths`, from input to output, with `activation` between them.

    `linear(in_features, out_features, rngs=rngs)` builds each layer: `ChunkLinear`, or a `functools.partial` of
    `CSRLinear` with its density.
    """

    def __init__(
        self,
        widths: Sequence[int],
        *,
        linear: Callable[..., nnx.Module] = ChunkLinear,
        activation: Callable[[Array], Array] = gelu,
        rngs: nnx.Rngs,
    ) -> None:
        if len(widths) < 2:
            raise ValueError(f"widths must hold at least the input's and the output's, not {list(widths)}")
        self.layers = nnx.List([linear(n_in, n_out, rngs=rngs) for n_in, n_out in itertools.pairwise(widths)])
        self.activation = activation

    def __call__(self, x: Array) -> Array:
        """`[..., widths[0]]` -> `[..., widths[-1]]`."""
        *hidden, last = self.layers
        for layer in hidden:
            x = self.activation(layer(x))
        return last(x)
