"""LayerNorm and RMSNorm."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.ops.norm import norm_and_bypass
from jsparse.parallel.axis import SINGLE, Axis


class Norm(nnx.Module):
    """Normalises the last axis in float32. With `centred` it is LayerNorm, else RMSNorm, which has no bias.

    `axis` is given where the input differs between shards, so that the gradient of the shared scale sums over them.
    """

    def __init__(
        self, width: int, *, centred: bool, eps: float, axis: Axis = SINGLE, implementation: str | None
    ) -> None:
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32)) if centred else None
        self.eps, self.axis, self.implementation = eps, axis, implementation

    def __call__(self, x: Array) -> Array:
        return self.fork(x)[0]

    def fork(self, x: Array) -> tuple[Array, Array]:
        """The normalised `x`, and the `x` to add a residual branch to."""
        bias = None if self.bias is None else self.axis.enter(self.bias[...])
        return norm_and_bypass(
            x, self.axis.enter(self.weight[...]), bias, eps=self.eps, implementation=self.implementation
        )
