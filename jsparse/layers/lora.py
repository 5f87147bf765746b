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
from jsparse.layers.formats import PLAIN, WeightFormat
from jsparse.layers.linear import Linear
from jsparse.ops.fp8 import FP8Activation, cotangent_of, on_array, unquantized
from jsparse.ops.linear import add_bias, cast_for, check_operands, linear_dx
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.split import Split, pieces

ADAPTERS = "lora_a", "lora_b"


class LoRALinear(Linear):
    """Multiplies by `weight + B A`, with `B` zero at first. Each part of a fused layer has its own pair, as in PEFT.

    `lora_a` is the parts' `A` `[rank, in]`, one under another, and `lora_b` their `B` `[part, rank]`. Both are zero
    until they are given `initial_adapters`. `shards` is the axis of tensor parallelism.
    """

    def __init__(
        self, in_features: int, out_features: int, *, rank: int, shards: Axis = SINGLE, **options: Any
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.rank, self.shards = rank, shards
        shapes = adapter_shapes("weight", (out_features, in_features), self.row_parts, rank)
        self.lora_a, self.lora_b = (nnx.Param(jnp.zeros(shape, jnp.float32)) for shape in shapes.values())

    def local_matmul(self, x: Array, bias: Array | None) -> Array:
        x = self._cast(x, bias)
        check_operands(x, self.weight[...], bias)
        operands = like_varying((x, lax.stop_gradient(self.operand), *self._pair()))
        y = add_bias(_adapted(self.format, *operands), bias)
        return y if self.tap is None else self.tap(y, unquantized(x))

    def splits(self) -> dict[str, Split]:
        if self.split is None:
            return {}
        return super().splits() | {"lora_a" if self.split.dim else "lora_b": self.split}

    @property
    def adapter_parts(self) -> dict[str, tuple[int, ...]]:
        """The `row_parts` of the two adapters."""
        return {"lora_a": (self.rank,) * len(self.row_parts), "lora_b": self.row_parts}

    @property
    def matrix(self) -> Array:
        a, b = self._pair()
        return self.weight[...] + b @ a

    def _pair(self) -> tuple[Array, Array]:
        """Return `A`, and `B` with each part's columns apart. The shards sum their gradients of the one they share."""
        a, b, splits = self.lora_a[...], self.lora_b[...], self.splits()
        a = a if "lora_a" in splits else self.shards.enter(a)
        b = b if "lora_b" in splits else self.shards.enter(b)
        return a, jax.scipy.linalg.block_diag(*pieces(b, self.row_parts, 0))


def initial_adapters(shapes: Mapping[str, Any], seed: int) -> dict[str, np.ndarray]:
    """Initialise the adapters among `shapes`: `A` like a linear layer's weight, and `B` to zero."""
    rng = np.random.default_rng(seed)

    def initial(name: str, rows: int, columns: int) -> np.ndarray:
        bound = columns**-0.5 if name.endswith(ADAPTERS[0]) else 0
        return rng.uniform(-bound, bound, (rows, columns)).astype(np.float32)

    return {name: initial(name, *leaf.shape) for name, leaf in shapes.items() if name.endswith(ADAPTERS)}


def adapter_shapes(
    weight: str, shape: tuple[int, ...], parts: tuple[int, ...], rank: int
) -> dict[str, tuple[int, int]]:
    """Return the names and shapes of `A` and `B`, for the matrix that is called `weight`."""
    return dict(zip(_names(weight), [(rank * len(parts), shape[1]), (shape[0], rank)], strict=True))


def merged(weight: str, arrays: Mapping[str, Any], parts: tuple[int, ...]) -> np.ndarray:
    """Add its adapters to the matrix of that name, on the host. In bfloat16 the sum would lose small updates."""
    matrix, a, b = (np.asarray(arrays[name]) for name in (weight, *_names(weight)))
    starts, total = np.cumsum(parts)[:-1], np.empty(matrix.shape, np.result_type(matrix, a))
    for up, down, rows in zip(np.split(b, starts), np.split(a, len(parts)), np.split(total, starts), strict=True):
        np.matmul(up, down, out=rows)
    return np.add(matrix, total, out=total)


def _names(weight: str) -> list[str]:
    return [weight.removesuffix("weight") + adapter for adapter in ADAPTERS]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _adapted(weight_format: WeightFormat, x: Array | FP8Activation, weight: Any, a: Array, b: Array) -> Any:
    full = unquantized(x)
    if weight_format != PLAIN:  # The adapters stay apart, or rounding would drown them.
        change = full @ a.T.astype(full.dtype) @ b.T.astype(full.dtype)
        return on_array(lambda y: y + change, weight_format.matmul(x, weight, None))
    return _low_rank_matmul(full, weight.T, a.T, b.T)


def _forward(
    weight_format: WeightFormat, x: Array | FP8Activation, weight: Array, a: Array, b: Array
) -> tuple[Any, tuple[Any, ...]]:
    full = unquantized(x)
    return _adapted(weight_format, x, weight, a, b), (x, full @ a.T.astype(full.dtype), weight, a, b)


def _backward(weight_format: WeightFormat, saved: tuple[Any, ...], cotangent: Array | FP8Activation) -> tuple[Any, ...]:
    (x, narrow, weight, a, b), g = saved, unquantized(cotangent)
    if weight_format != PLAIN:
        dx = linear_dx(cotangent, weight, fp8=weight_format.fp8_matmul) + g @ b.astype(g.dtype) @ a.astype(g.dtype)
    else:  # Without the barrier XLA would keep the forward pass's merged matrix until now.
        g, weight, a, b = lax.optimization_barrier((g, weight, a, b))
        dx = _low_rank_matmul(g, weight, b, a)
    outer = functools.partial(jnp.einsum, "...o,...i->oi", preferred_element_type=sum_dtype(g))
    da, db = outer(g @ b.astype(g.dtype), unquantized(x)), outer(g, narrow)
    # Nor may it put these off, and keep every layer's `g`.
    dx, da, db = lax.optimization_barrier((dx, da.astype(a.dtype), db.astype(b.dtype)))
    return cotangent_of(x, dx), None, da, db


_adapted.defvjp(_forward, _backward)


def _low_rank_matmul(x: Array, matrix: Array, first: Array, second: Array) -> Array:
    """Compute `x @ (matrix + first @ second)`. The low-rank term joins the smaller of the matrix and the result."""
    matrix, first, second = cast_for(x, matrix), first.astype(x.dtype), second.astype(x.dtype)
    if x.size // x.shape[-1] > len(matrix):
        return x @ (matrix + first @ second)
    return x @ matrix + x @ first @ second
