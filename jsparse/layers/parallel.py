"""Megatron's column- and row-parallel uses of a linear layer, and tables that are split by vocabulary.

On a single device these are plain calls, which serve a layer of any kind.
"""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.kernels.xla.softmax import MASKED
from jsparse.layers.formats import PLAIN, WeightFormat
from jsparse.layers.taps import chunk_layers
from jsparse.ops.cross_entropy import Patch
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split, SplitModule

TUNED_ROWS = "tuned_rows"


def column_parallel(layer: Any, x: Array, axis: Axis) -> Array:
    """Every shard takes the whole input and computes its piece of the output."""
    return layer(axis.enter(x))


def row_parallel(layer: Any, x: Array, axis: Axis) -> Array:
    """Every shard takes its piece of the input, and the partial outputs are summed. The first shard adds the bias."""
    if axis.name is None:
        return layer(x)
    bias = None if layer.bias is None else jnp.where(axis.index() == 0, layer.bias[...], 0)
    return axis.leave(layer.matmul(x, bias))


def row_parts(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """Return the `row_parts` of each `ChunkLinear` under the name of its weight."""
    return {layer.weight: module.row_parts for module, layer in chunk_layers(model)}


class VocabularyTable(SplitModule):
    """Holds a row for each token id, as the embedding or as the head. Rows that only pad the vocabulary stay zero.

    The rows of the ascending `tuned_ids` are read from a small parameter that all shards hold, and that starts at zero.
    `weight_format` only says whether the head's dX is an 8-bit matmul, since a table is never quantised.
    """

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        *,
        rows: int,
        axis: Axis,
        weight_format: WeightFormat = PLAIN,
        tuned_ids: tuple[int, ...] = (),
    ) -> None:
        self.vocab_size, self.axis, self.format, self.tuned_ids = len(weight), axis, weight_format, tuned_ids
        padding = 0, rows - len(weight)
        self.weight = nnx.Param(jnp.pad(weight, (padding, (0, 0))))
        self.bias = None if bias is None else nnx.Param(jnp.pad(bias, padding))
        if tuned_ids:
            self.tuned_rows = nnx.Param(jnp.zeros((len(tuned_ids), weight.shape[1]), jnp.float32))

    def splits(self) -> dict[str, Split]:
        return dict.fromkeys(["weight"] if self.bias is None else ["weight", "bias"], Split(0, self.weight.shape[:1]))

    def embed(self, tokens: Array, dtype: DTypeLike) -> Array:
        """Map ids `[...]` to `[..., width]`. A shard contributes zeros for the ids that it does not hold."""
        rows = tokens.astype(jnp.int32) - self._first_id()
        found = self.weight[...].at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        found = self.axis.leave(found.astype(dtype))
        if not self.tuned_ids:
            return found
        matches = tokens[..., None] == jnp.asarray(self.tuned_ids)
        tuned = matches.any(axis=-1)
        places = jnp.where(tuned, matches.argmax(axis=-1), len(self.tuned_ids))
        own = self.tuned_rows[...].at[places].get(mode="fill", fill_value=0)
        return jnp.where(tuned[..., None], own.astype(dtype), found)

    def patch(self) -> Patch | None:
        """Return what the tuned rows change in this shard's part of the head."""
        if not self.tuned_ids:
            return None
        rows, weight = jnp.asarray(self.tuned_ids) - self._first_id(), lax.stop_gradient(self.weight[...])
        rows = jnp.where(rows >= 0, rows, len(weight))
        return Patch(rows, self.axis.enter(self.tuned_rows[...]) - weight.at[rows].get(mode="clip"))

    def masked_bias(self) -> Array:
        """Return the head's bias `[rows]`, so low on padding that those ids get no probability and no gradient."""
        ids = self._first_id() + jnp.arange(self.weight.shape[0])
        return jnp.where(ids < self.vocab_size, jnp.float32(0) if self.bias is None else self.bias[...], MASKED)

    def _first_id(self) -> Array:
        return self.axis.index() * self.weight.shape[0]
