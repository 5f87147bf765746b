"""LoRA: frozen linear layers, each with a pair of narrow matrices that train in its place."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.layers.chunks import chunk_layers
from jsparse.layers.linear import Linear
from jsparse.layers.parallel import model_splits, pieces
from jsparse.ops.fp8 import FP8Activation, Quantized, cotangent_of, on_array, unquantized
from jsparse.ops.input_squares import InputMeter
from jsparse.ops.linear import add_bias, cast_for, check_operands, linear, linear_dx
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.split import Split

ADAPTERS = "lora_a", "lora_b"


class LoRALinear(Linear):
    """Multiplies by `weight + B A`, with `B` zero at first. Each part of a fused layer has its own pair, as in PEFT.

    `lora_a` is the parts' `A` `[rank, in]`, one under another, and `lora_b` their `B` `[part, rank]`.
    """

    lora_a: nnx.Param
    lora_b: nnx.Param
    split: Split | None
    axis: Axis
    parts: tuple[int, ...]
    tap: InputMeter | None = None

    def splits(self) -> dict[str, Split]:
        return {} if self.split is None else {"lora_a" if self.split.dim else "lora_b": self.split}

    def row_parts(self) -> dict[str, tuple[int, ...]]:
        return {"lora_a": (self.lora_b.shape[1],) * len(self.parts), "lora_b": self.parts}

    @property
    def matrix(self) -> Array:
        weight, a, b = self.weight[...], *self._pair()
        return weight + b @ a

    def product(self, x: Array, bias: Array | None) -> Array:
        check_operands(x := self._cast(x, bias), self.weight[...], bias)
        operands = like_varying((x, lax.stop_gradient(self.operand), *self._pair()))
        y = add_bias(_adapted(self.fp8, *operands), bias)
        return y if self.tap is None else self.tap(y, unquantized(x))

    def _pair(self) -> tuple[Array, Array]:
        """`A`, and `B` with each part's columns apart. The shards' gradients of the one that they share are summed."""
        a, b = (p[...] if name in self.splits() else self.axis.enter(p[...]) for name, p in self._adapters())
        return a, jax.scipy.linalg.block_diag(*pieces(b, self.parts, 0))

    def _adapters(self) -> list[tuple[str, nnx.Param]]:
        return [(name, getattr(self, name)) for name in ADAPTERS]


def add_adapters(model: nnx.Module, rank: int, axis: Axis = SINGLE) -> None:
    """Turn every `ChunkLinear` into a `LoRALinear`. Its adapters are zero until `draw_adapters` fills them."""
    splits = model_splits(model)
    layers: dict[Any, str] = {module: layer.weight for module, layer in chunk_layers(model)}
    for module, weight in layers.items():
        module.__class__, split, shape = LoRALinear, splits.get(weight), module.weight.shape
        module.split, module.axis = nnx.static(split), axis
        module.parts = split.parts if split and split.dim == 0 else shape[:1]
        shapes = adapter_shapes(weight, shape, module.parts, rank).values()
        module.lora_a, module.lora_b = (nnx.Param(jnp.zeros(size, jnp.float32)) for size in shapes)


def draw_adapters(shapes: Mapping[str, Any], seed: int) -> dict[str, np.ndarray]:
    """The first values of the adapters among `shapes`: `A` as a linear layer's weight starts, and `B` zero."""
    rng = np.random.default_rng(seed)

    def draw(name: str, rows: int, columns: int) -> np.ndarray:
        bound = columns**-0.5 if name.endswith(ADAPTERS[0]) else 0
        return rng.uniform(-bound, bound, (rows, columns)).astype(np.float32)

    return {name: draw(name, *leaf.shape) for name, leaf in shapes.items() if name.endswith(ADAPTERS)}


def adapter_shapes(
    weight: str, shape: tuple[int, ...], parts: tuple[int, ...], rank: int
) -> dict[str, tuple[int, int]]:
    """The names and shapes of `A` and `B`, for the matrix that is called `weight`."""
    return dict(zip(_names(weight), [(rank * len(parts), shape[1]), (shape[0], rank)], strict=True))


def merged(weight: str, arrays: Mapping[str, Any], parts: tuple[int, ...]) -> np.ndarray:
    """The matrix of that name with its adapters added, on the host. In bfloat16 the sum would lose small updates."""
    matrix, a, b = (np.asarray(arrays[name]) for name in (weight, *_names(weight)))
    pairs = zip(np.split(b, np.cumsum(parts)[:-1]), np.split(a, len(parts)), strict=True)
    return matrix + np.vstack([up @ down for up, down in pairs])


def _names(weight: str) -> list[str]:
    return [weight.removesuffix("weight") + adapter for adapter in ADAPTERS]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _adapted(fp8: bool, x: Array | FP8Activation, weight: Array | Quantized, a: Array, b: Array) -> Any:
    full = unquantized(x)
    if fp8 or isinstance(weight, Quantized):  # The adapters stay apart, or rounding would drown them.
        change = full @ a.T.astype(full.dtype) @ b.T.astype(full.dtype)
        return on_array(lambda y: y + change, linear(x, weight, None, fp8=fp8))
    return _product(full, weight.T, a.T, b.T)


def _forward(fp8: bool, x: Array | FP8Activation, weight: Array, a: Array, b: Array) -> tuple[Any, tuple[Any, ...]]:
    full = unquantized(x)
    return _adapted(fp8, x, weight, a, b), (x, full @ a.T.astype(full.dtype), weight, a, b)


def _backward(fp8: bool, saved: tuple[Any, ...], cotangent: Array | FP8Activation) -> tuple[Any, ...]:
    (x, narrow, weight, a, b), g = saved, unquantized(cotangent)
    if fp8 or isinstance(weight, Quantized):
        dx = linear_dx(cotangent, weight, fp8=fp8) + g @ b.astype(g.dtype) @ a.astype(g.dtype)
    else:  # Without the barrier XLA would keep the forward pass's merged matrix until now.
        g, weight, a, b = lax.optimization_barrier((g, weight, a, b))
        dx = _product(g, weight, b, a)
    outer = functools.partial(jnp.einsum, "...o,...i->oi", preferred_element_type=sum_dtype(g))
    da, db = outer(g @ b.astype(g.dtype), unquantized(x)), outer(g, narrow)
    # Nor may it put these off, and keep every layer's `g`.
    dx, da, db = lax.optimization_barrier((dx, da.astype(a.dtype), db.astype(b.dtype)))
    return cotangent_of(x, dx), None, da, db


_adapted.defvjp(_forward, _backward)


def _product(x: Array, matrix: Array, first: Array, second: Array) -> Array:
    """`x @ (matrix + first @ second)`. The narrow product is added to the smaller of the matrix and the result."""
    matrix, first, second = cast_for(x, matrix), first.astype(x.dtype), second.astype(x.dtype)
    if x.size // x.shape[-1] > len(matrix):
        return x @ (matrix + first @ second)
    return x @ matrix + x @ first @ second
