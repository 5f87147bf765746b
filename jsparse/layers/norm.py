"""LayerNorm and RMSNorm."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jsparse.layouts.chunks import sum_dtype
from jsparse.parallel.axis import SINGLE, Axis


class Norm(nnx.Module):
    """Normalises the last axis in float32. With `centred` it is LayerNorm, else RMSNorm, which has no bias.

    `axis` is given where the input differs between shards, so that the gradient of the shared scale sums over them.
    """

    def __init__(self, width: int, *, centred: bool, eps: float, axis: Axis = SINGLE) -> None:
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32)) if centred else None
        self.eps, self.axis = eps, axis

    def __call__(self, x: Array) -> Array:
        y = x.astype(sum_dtype(x))
        if self.bias is not None:
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.eps)
        y *= self.axis.enter(self.weight[...])
        return (y if self.bias is None else y + self.axis.enter(self.bias[...])).astype(x.dtype)
