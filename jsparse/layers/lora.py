"""LoRA: frozen linear layers, each with a pair of narrow matrices that train in its place."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jsparse.kernels.array_types import like_varying, sum_dtype
from jsparse.layers.formats import PLAIN, WeightFormat
from jsparse.layers.linear import Linear
from jsparse.layers.taps import chunk_layers
from jsparse.ops.fp8 import FP8Activation, cotangent_of, on_array, unquantized
from jsparse.ops.linear import add_bias, cast_for, check_operands
from jsparse.parallel.axis import SINGLE, Axis
from jsparse.parallel.split import Split, pieces

ADAPTERS = "lora_a", "lora_b"


class Place(NamedTuple):
    """Where LoRA may put a pair."""

    layer: str
    """The end of a layer's dotted path."""
    part: int | None
    """The part of a fused layer, counted from its end, where -1 is the last. `None` stands for each part."""


@dataclasses.dataclass(frozen=True)
class LoRASpec:
    """The adapters of a model. Without `places`, every part of every layer has one."""

    rank: int
    scale: float = 1.0
    places: frozenset[Place] = frozenset()

    def adapted_rows(self, layer: str, row_parts: tuple[int, ...], experts: int = 1) -> tuple[range, ...]:
        """Return the rows of each part that has a pair, in the layer of that path. An expert is adapted whole."""
        named = {place.part for place in self.places if ends_with(layer, place.layer)} if self.places else {None}
        if experts > 1 and named:
            named, row_parts = {None}, (sum(row_parts) // experts,) * experts
        bounds = itertools.pairwise(itertools.accumulate(row_parts, initial=0))
        return tuple(range(*rows) for part, rows in enumerate(bounds, -len(row_parts)) if named & {part, None})

    def adapted_weights(self, plain: nnx.Module) -> dict[str, tuple[range, ...]]:
        """Return `adapted_rows` under the name of each weight that has any, for a model built without adapters."""
        rows = {
            names.weight: self.adapted_rows(names.weight.removesuffix(".weight"), layer.row_parts, layer.experts)
            for layer, names in chunk_layers(plain)
        }
        return {weight: parts for weight, parts in rows.items() if parts}


def ends_with(path: str, end: str) -> bool:
    """Return whether `end` is the last parts of a dotted `path`."""
    return f".{path}".endswith(f".{end}")


class LoRALinear(Linear):
    """Multiplies by `weight + scale B A`, with `B` zero at first. Each part of a fused layer can have its own pair.

    `adapted` gives the rows of the parts that have one. `lora_a` is their `A` `[rank, in]`, one under another, and
    `lora_b` their `B` `[part, rank]`. Both are zero until they are given `initial_adapters`. `shards` is the axis of
    tensor parallelism.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        spec: LoRASpec,
        adapted: tuple[range, ...],
        shards: Axis = SINGLE,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **options)
        self.rank, self.scale, self.adapted, self.shards = spec.rank, spec.scale, adapted, shards
        self.lora_a = nnx.Param(jnp.zeros((spec.rank * len(adapted), in_features), jnp.float32))
        self.lora_b = nnx.Param(jnp.zeros((sum(map(len, adapted)), spec.rank), jnp.float32))

    def local_matmul(self, x: Array, bias: Array | None) -> Array:
        x = self._cast(x, bias)
        check_operands(x, self.operand, bias)
        operands = like_varying((x, self.operand, *self._pair()))
        y = add_bias(_adapted(self.format, *operands), bias)
        return y if self.tap is None else self.tap(y, unquantized(x))

    def splits(self) -> dict[str, Split]:
        if self.split is None:
            return {}
        own = {"lora_a": self.split} if self.split.dim else {"lora_b": Split(0, self.adapter_parts["lora_b"])}
        return super().splits() | own

    @property
    def adapter_parts(self) -> dict[str, tuple[int, ...]]:
        """The `row_parts` of the two adapters."""
        return {"lora_a": (self.rank,) * len(self.adapted), "lora_b": tuple(map(len, self.adapted))}

    @property
    def matrix(self) -> Array:
        a, b = self._pair()
        return self.weight[...] + b @ a

    def _pair(self) -> tuple[Array, Array]:
        """Return `A`, and `scale B` with each part's columns apart. Shards sum the gradients of the one they share."""
        a, b, splits = self.lora_a[...], self.lora_b[...], self.splits()
        a = a if "lora_a" in splits else self.shards.enter(a)
        b = b if "lora_b" in splits else self.shards.enter(b)
        parts = self.adapter_parts["lora_b"]
        blocks = pieces(b if self.scale == 1 else self.scale * b, parts, 0)
        # A part without a pair gets rows of zeros. A block without columns would crash JAX 0.11's compiler on a mesh.
        ends = [*(rows.start for rows in self.adapted[1:]), sum(self.row_parts)]
        gaps = [self.adapted[0].start, *(end - rows.stop for rows, end in zip(self.adapted, ends, strict=True))]
        before, *after = (rows * len(b) // sum(parts) for rows in gaps)
        if before or any(after):
            blocks = [jnp.pad(block, ((0 if i else before, after[i]), (0, 0))) for i, block in enumerate(blocks)]
        return a, jax.scipy.linalg.block_diag(*blocks)


def initial_adapters(shapes: Mapping[str, tuple[int, ...]], seed: int) -> dict[str, np.ndarray]:
    """Initialise the adapters among `shapes`: `A` like a linear layer's weight, and `B` to zero."""
    rng = np.random.default_rng(seed)

    def initial(name: str, rows: int, columns: int) -> np.ndarray:
        bound = columns**-0.5 if name.endswith(ADAPTERS[0]) else 0
        return rng.uniform(-bound, bound, (rows, columns)).astype(np.float32)

    return {name: initial(name, *shape) for name, shape in shapes.items() if name.endswith(ADAPTERS)}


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
        dx = weight_format.input_gradient(cotangent, weight) + g @ b.astype(g.dtype) @ a.astype(g.dtype)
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
