"""Random projections of the layers' weight gradients, which score every chunk for the price of a pass without dW."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.chunks.layout import ChunkLayout
from jsparse.layers.chunks import chunk_layers
from jsparse.layers.narrow import with_narrow_gradient
from jsparse.layers.taps import Tap
from jsparse.names import named_leaves
from jsparse.ops.fp8 import unquantized
from jsparse.ops.linear import linear


def project_gradients(
    loss_fn: Callable[[nnx.Module], Array], model: nnx.Module, layout: ChunkLayout, directions: Sequence[Array]
) -> list[Array]:
    """`dW @ directions[i].T` `[out, rank]` for each layer of `layout`, taken as `g.T @ (x @ directions[i].T)`.

    `directions[i]` is `[rank, in]`. If they are random signs, a row's mean square estimates that of dW times `in`.
    """

    def run(projections: list[Array]) -> Array:
        probed = nnx.clone(model)
        for module, layer in chunk_layers(probed):
            place = layout.layers.index(layer)
            module.tap = nnx.data(_Probe(directions[place], projections[place]))
        return loss_fn(probed)

    leaves = named_leaves(nnx.state(model, nnx.Param))
    weights = [leaves[layer.weight] for layer in layout.layers]
    return jax.grad(run)([jnp.zeros_like(w, jnp.float32, (len(w), len(directions[0]))) for w in weights])


class _Probe(Tap):
    def __init__(self, directions: Array, projection: Array) -> None:
        self.directions, self.projection = nnx.Variable(directions), nnx.Variable(projection)

    def __call__(self, x: Array, weight: Array, bias: Array | None, *, fp8: bool) -> Array:
        narrow = linear(jax.lax.stop_gradient(unquantized(x)), self.directions[...], None)
        return with_narrow_gradient(linear(x, weight, bias, fp8=fp8), narrow, self.projection[...])
