"""Weight formats: how the devices hold a layer's matrix, and how the layer multiplies by it."""

import dataclasses
import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.ops import int8
from jsparse.ops.fp8 import E4M3, FP8Activation, Quantized, scale_for, unquantized
from jsparse.ops.linear import add_bias, linear, linear_dx
from jsparse.parallel.split import Split

_HEADROOM = 4
_INT8_HEADROOM, _LEAST_ROW = 1.5, 2.0**-8


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    """The plain format holds a matrix as it is. A quantised one holds values of type `dtype` and a scale."""

    fp8_matmul: bool = False
    """Whether the operands of the forward matmul and of dX are rounded to 8-bit floats."""
    group: int = 1
    """So many neighbouring columns can only be encoded together."""
    quantized: ClassVar[bool] = False
    dtype: ClassVar[DTypeLike | None] = None
    scales_rows: ClassVar[bool] = False
    """Whether the scale is `[out]`, and not one number."""

    @property
    def precision(self) -> str:
        """The setting that names these matmuls."""
        return "fp8" if self.fp8_matmul else "bf16"

    @property
    def scale_name(self) -> str:
        """The layer's parameter for the scale. The two kinds differ, so that no run resumes with the wrong one."""
        return "weight_scales" if self.scales_rows else "weight_scale"

    def scale_of(self, weight: str) -> str:
        """Return the full name of the scale that goes with the weight of this name."""
        return weight.removesuffix("weight") + self.scale_name

    def for_layer(self, in_features: int, split: Split | None) -> "WeightFormat":
        """Return the format that a layer with so many columns takes, if it is cut as `split` says."""
        return self

    def widened(self) -> "WeightFormat":
        """Return the format that holds the same weights, and multiplies in the type of the activations."""
        return dataclasses.replace(self, fp8_matmul=False)

    def choose_scale(self, weight: Array) -> Array:
        """Return the scale that `weight` `[out, in]` keeps for a whole run."""
        raise TypeError("a plain weight has no scale")

    def encode(self, weight: Array, scale: Any) -> Array:
        """Return the values that stand for `weight`, or for some whole groups of its columns."""
        return weight

    def decode(self, values: Array, scale: Any) -> Array:
        """Return the matrix that `values` stand for, up to a rotation within each group."""
        return values

    def operand(self, values: Array, scale: Any) -> Array | Quantized:
        """Return the weight in the form that `matmul` takes."""
        return values

    def in_same_basis(self, x: Array, operand: Array | Quantized) -> tuple[Array, Array | Quantized]:
        """Return both in a form that a matmul takes which knows of scales, and not of rotations."""
        return x, operand

    def matmul(
        self, x: Array | FP8Activation, operand: Array | Quantized, bias: Array | None, *, frozen: bool = False
    ) -> Any:
        """Compute `x @ weight.T + bias`: `[..., in]`, `[out, in]`, `[out]` -> `[..., out]`."""
        return linear(x, operand, bias, fp8=self.fp8_matmul, frozen=frozen)

    def input_gradient(self, g: Array | FP8Activation, operand: Array | Quantized) -> Array:
        """Compute `g @ weight`, as the backward pass of `matmul` does."""
        return linear_dx(g, operand, fp8=self.fp8_matmul)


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


@dataclasses.dataclass(frozen=True)
class Int8Format(WeightFormat):
    """A weight takes one byte after a Hadamard rotation of its group, and each row has a scale."""

    int8_matmul: bool = True
    most_shards: int = 1
    """No group straddles a cut of the columns into so many parts, so every mesh holds the same values."""
    quantized = scales_rows = True
    dtype = jnp.dtype(jnp.int8)

    @property
    def precision(self) -> str:
        return "int8" if self.int8_matmul else "bf16"

    def for_layer(self, in_features: int, split: Split | None) -> "Int8Format":
        parts = self.most_shards if split is not None and split.dim else 1
        return dataclasses.replace(self, group=math.gcd(in_features // parts, int8.GROUP))

    def widened(self) -> "Int8Format":
        return dataclasses.replace(self, int8_matmul=False)

    def choose_scale(self, weight: Array) -> Array:
        """A row may grow by half. A small one gets more room, as it takes steps of the same size as the others."""
        largest = jnp.max(jnp.abs(int8.rotate(weight.astype(jnp.bfloat16), self.group)), axis=1).astype(jnp.float32)
        least = jnp.maximum(jnp.mean(largest) / 4, _LEAST_ROW * self.group**0.5)
        return lax.reduce_precision(jnp.maximum(largest, least) * (_INT8_HEADROOM / int8.LARGEST), 8, 7)

    def encode(self, weight: Array, scale: Array) -> Array:
        return int8.encode(weight, scale, self.group)

    def decode(self, values: Array, scale: Array) -> Array:
        return values * (scale * self.group**-0.5)[:, None]

    def operand(self, values: Array, scale: Array) -> Quantized:
        return Quantized(values, scale)

    def in_same_basis(self, x: Array, operand: Any) -> tuple[Array, Quantized]:
        return int8.rotate(x, self.group), self._rotated(operand)

    def matmul(self, x: Array | FP8Activation, operand: Any, bias: Array | None, *, frozen: bool = False) -> Array:
        if self.int8_matmul:
            return add_bias(int8.matmul(unquantized(x), operand, self.group), bias)
        return linear(*self.in_same_basis(unquantized(x), operand), bias)

    def input_gradient(self, g: Array | FP8Activation, operand: Any) -> Array:
        if self.int8_matmul:
            return int8.input_gradient(unquantized(g), operand, self.group)
        return int8.rotate(linear_dx(g, self._rotated(operand), fp8=False), self.group)

    def _rotated(self, operand: Quantized) -> Quantized:
        """Return the matrix that multiplies rotated inputs."""
        return Quantized(operand.values, operand.scale[:, None] / self.group)


PLAIN = WeightFormat()
