"""Weight formats: how the devices hold a layer's matrix, and how the layer multiplies by it."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.ops.fp8 import E4M3, FP8Activation, Quantized, scale_for
from jsparse.ops.linear import linear

_HEADROOM = 4


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """The plain format holds a matrix as it is. A quantised one holds values of type `dtype` and a scale."""

    fp8_matmul: bool = False
    """Whether the operands of the forward matmul and of dX are rounded to 8 bits."""
    quantized: ClassVar[bool] = False
    dtype: ClassVar[DTypeLike | None] = None

    def choose_scale(self, weight: Array) -> Array:
        """Return the scale that `weight` `[out, in]` keeps for a whole run."""
        raise TypeError("a plain weight has no scale")

    def encode(self, weight: Array, scale: Any) -> Array:
        """Return the values that stand for `weight`, or for some of its columns."""
        return weight

    def decode(self, values: Array, scale: Any) -> Array:
        return values

    def operand(self, values: Array, scale: Any) -> Array | Quantized:
        """Return the weight in the form that `matmul` takes."""
        return values

    def matmul(
        self, x: Array | FP8Activation, operand: Array | Quantized, bias: Array | None, *, frozen: bool = False
    ) -> Any:
        """Compute `x @ weight.T + bias`: `[..., in]`, `[out, in]`, `[out]` -> `[..., out]`."""
        return linear(x, operand, bias, fp8=self.fp8_matmul, frozen=frozen)


@dataclasses.dataclass(frozen=True)
class FP8Format(WeightFormat):
    """A weight takes one byte, and a matrix has one scale."""

    quantized = True
    dtype = jnp.dtype(E4M3)

    def choose_scale(self, weight: Array) -> Array:
        """The scale leaves room for weights up to 14, and up to seven times the largest of today."""
        return _HEADROOM * jnp.maximum(scale_for(weight), scale_for(jnp.float32(1)))

    def encode(self, weight: Array, scale: Array) -> Array:
        """The weight is rounded to bfloat16 first, like its host copy. What has outgrown the scale is clipped."""
        largest = float(jnp.finfo(E4M3).max)
        as_bfloat16 = lax.reduce_precision(weight.astype(jnp.float32), 8, 7)  # XLA may skip a cast there and back.
        return jnp.clip(as_bfloat16 * (1 / scale), -largest, largest).astype(E4M3)

    def decode(self, values: Array, scale: Array) -> Array:
        return values.astype(jnp.float32) * scale

    def operand(self, values: Array, scale: Array) -> Quantized:
        return Quantized(values, scale)


PLAIN = WeightFormat()
