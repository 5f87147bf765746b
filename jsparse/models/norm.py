"""LayerNorm and RMSNorm."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jsparse.config.model import GPTConfig
from jsparse.kernels.array_types import sum_dtype
from jsparse.ops.norm import fp8_norm_and_bypass, norm_and_bypass
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.split import Split, SplitModule


class Norm(SplitModule):
    """Normalises the last axis in float32. With `centred` it is LayerNorm, else RMSNorm, which has no bias.

    With `zero_centered` it scales by `1 + weight`.
    `axis` is given where the input differs between shards, so that the gradient of the shared scale sums over them.
    """

    def __init__(
        self,
        width: int,
        *,
        centred: bool,
        eps: float,
        zero_centered: bool = False,
        axis: Axis = SINGLE,
        implementation: str | None,
    ) -> None:
        self.weight = nnx.Param((jnp.zeros if zero_centered else jnp.ones)(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32)) if centred else None
        self.eps, self.zero_centered, self.axis, self.implementation = eps, zero_centered, axis, implementation

    def __call__(self, x: Array) -> Array:
        return self.fork(x)[0]

    def fork(self, x: Array, *, fp8: bool = False) -> tuple[Any, Array]:
        """Return the normalised `x` (an `FP8Activation` with `fp8`), and the `x` to add a residual branch to."""
        bias = None if self.bias is None else self.axis.enter(self.bias[...])
        norm = fp8_norm_and_bypass if fp8 else norm_and_bypass
        with jax.named_scope("norm"):
            return norm(x, self.axis.enter(self._scale), bias, eps=self.eps, implementation=self.implementation)

    @property
    def _scale(self) -> Array:
        weight = self.weight[...]
        return 1 + weight.astype(sum_dtype(weight)) if self.zero_centered else weight


class NormAcrossHeads(Norm):
    """RMSNorm of `[..., heads, head size]` over both axes. Each shard holds some of the heads, and their weights."""

    def splits(self) -> dict[str, Split]:
        return {"weight": Split(0, self.weight.shape)}

    def __call__(self, x: Array) -> Array:
        if self.axis.name is None:
            return super().__call__(x.reshape(*x.shape[:-2], -1)).reshape(x.shape)
        wide = x.astype(sum_dtype(x))
        squares = self.axis.enter(self.axis.leave(jnp.square(wide).mean(axis=(-2, -1), keepdims=True)))
        scale = lax.rsqrt(squares / self.axis.size + self.eps) * self._scale.reshape(x.shape[-2:])
        return (wide * scale).astype(x.dtype)


def configured_norm(config: GPTConfig, implementation: str | None, width: int | None = None) -> Norm:
    """Build the model's usual norm, by default of the model's width."""
    return Norm(
        width or config.n_embd,
        centred=config.norm == "layer",
        eps=config.norm_eps,
        zero_centered=config.zero_centered_norm,
        implementation=implementation,
    )
