"""Megatron's column- and row-parallel layers, and tables split by vocabulary.

Each is built at full size and says in `splits` how its parameters are cut. Inside `shard_map` it then runs on whatever
piece it is given. On a single device all of them are plain layers.
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jsparse.chunks.layer import ChunkLinear
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split


class ColumnLinear(ChunkLinear):
    """Every shard takes the whole input and computes its piece of each of the outputs `parts`."""

    def __init__(self, in_features: int, parts: tuple[int, ...], *, use_bias: bool, axis: Axis, rngs: nnx.Rngs) -> None:
        super().__init__(in_features, sum(parts), use_bias=use_bias, rngs=rngs)
        self.parts, self.axis = parts, axis

    def splits(self) -> dict[str, Split]:
        return {"weight": Split(0, self.parts), "bias": Split(0, self.parts)}

    def __call__(self, x: Array) -> Array:
        return super().__call__(self.axis.enter(x))

    def pieces(self, x: Array) -> list[Array]:
        """`[..., in]` -> this shard's `[..., part / shards]` for each part."""
        y = self(x)
        ends = [sum(self.parts[:i]) * y.shape[-1] // sum(self.parts) for i in range(1, len(self.parts))]
        return jnp.split(y, ends, axis=-1)


class RowLinear(ChunkLinear):
    """Every shard takes its piece of the input, and the partial outputs are summed. The first shard adds the bias."""

    def __init__(self, in_features: int, out_features: int, *, use_bias: bool, axis: Axis, rngs: nnx.Rngs) -> None:
        super().__init__(in_features, out_features, use_bias=use_bias, rngs=rngs)
        self.axis = axis

    def splits(self) -> dict[str, Split]:
        out_features, in_features = self.weight.shape
        return {"weight": Split(1, (in_features,)), "bias": Split(0, (out_features,), copied=True)}

    def __call__(self, x: Array) -> Array:
        bias = None if self.bias is None else jnp.where(self.axis.index() == 0, self.bias[...], 0)
        return self.axis.leave(self.product(x, bias))


class VocabularyTable(nnx.Module):
    """A row for each token id, as the embedding or as the head. Rows that only pad the vocabulary stay zero."""

    def __init__(self, weight: Array, bias: Array | None, *, rows: int, axis: Axis) -> None:
        self.vocab_size, self.axis = len(weight), axis
        padding = 0, rows - len(weight)
        self.weight = nnx.Param(jnp.pad(weight, (padding, (0, 0))))
        self.bias = None if bias is None else nnx.Param(jnp.pad(bias, padding))

    def splits(self) -> dict[str, Split]:
        return dict.fromkeys(["weight", "bias"], Split(0, self.weight.shape[:1]))

    def embed(self, tokens: Array, dtype: DTypeLike) -> Array:
        """int `[...]` -> `[..., width]`. A shard contributes zeros for the ids that it does not hold."""
        rows = tokens.astype(jnp.int32) - self._first_id()
        found = self.weight[...].at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return self.axis.leave(found.astype(dtype))

    def masked_bias(self) -> Array:
        """`[rows]`: the head's bias, so low on padding that those ids get no probability and no gradient."""
        ids = self._first_id() + jnp.arange(self.weight.shape[0])
        return jnp.where(ids < self.vocab_size, jnp.float32(0) if self.bias is None else self.bias[...], -1e30)

    def _first_id(self) -> Array:
        return self.axis.index() * self.weight.shape[0]
