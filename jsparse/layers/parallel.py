"""Megatron's column- and row-parallel uses of a linear layer, and tables split by vocabulary.

A layer is built at full size, and its owner says in `splits` how it is cut. Inside `shard_map` it then runs on whatever
piece it is given. On a single device these are plain calls, which serve a layer of any kind.
"""

import itertools
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jsparse.layers.chunks import chunk_layers
from jsparse.layers.linear import Linear
from jsparse.ops.cross_entropy import MASKED, Patch
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split

TUNED_ROWS = "tuned_rows"


def column_parallel(layer: Any, x: Array, axis: Axis) -> Array:
    """Every shard takes the whole input and computes its piece of the output."""
    return layer(axis.enter(x))


def row_parallel(layer: Any, x: Array, axis: Axis) -> Array:
    """Every shard takes its piece of the input, and the partial outputs are summed. The first shard adds the bias."""
    if axis.name is None:
        return layer(x)
    bias = None if layer.bias is None else jnp.where(axis.index() == 0, layer.bias[...], 0)
    return axis.leave(layer.product(x, bias))


def pieces(array: Array, parts: tuple[int, ...], dim: int = -1) -> list[Array]:
    """A shard's piece of each of `parts`, such as q, k and v, which lie end to end along `dim`."""
    return jnp.split(array, [end * array.shape[dim] // sum(parts) for end in itertools.accumulate(parts[:-1])], dim)


def model_splits(model: nnx.Module) -> dict[str, Split]:
    """How each parameter is cut. Those that are not named are the same on all shards.

    A module's `splits` names its own parameters, or linear layers with the split of their weight.
    """
    splits = {}
    for path, module in nnx.iter_modules(model):
        for name, split in getattr(module, "splits", dict)().items():
            place, member = ".".join(map(str, (*path, name))), getattr(module, name)
            if isinstance(member, nnx.Param):
                splits[place] = split
            elif isinstance(member, Linear):
                splits[f"{place}.weight"] = split
                if member.bias is not None:
                    splits[f"{place}.bias"] = Split(0, member.bias.shape, copied=True) if split.dim else split
    return splits


def row_parts(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """For the weight of each `ChunkLinear`: the rows of each matrix that is fused in it."""
    by_row = {name: split.parts for name, split in model_splits(model).items() if split.dim == 0}
    return {layer.weight: by_row.get(layer.weight, (layer.out_features,)) for _, layer in chunk_layers(model)}


class VocabularyTable(nnx.Module):
    """A row for each token id, as the embedding or as the head. Rows that only pad the vocabulary stay zero."""

    fp8 = False
    """Whether, as the head, it takes its dX in 8 bits."""
    tuned_ids: tuple[int, ...] = ()

    def __init__(self, weight: Array, bias: Array | None, *, rows: int, axis: Axis) -> None:
        self.vocab_size, self.axis = len(weight), axis
        padding = 0, rows - len(weight)
        self.weight = nnx.Param(jnp.pad(weight, (padding, (0, 0))))
        self.bias = None if bias is None else nnx.Param(jnp.pad(bias, padding))

    def splits(self) -> dict[str, Split]:
        return dict.fromkeys(["weight", "bias"], Split(0, self.weight.shape[:1]))

    def tune_rows(self, ids: tuple[int, ...]) -> None:
        """Read the rows of these ascending ids from a small parameter that all shards hold. It starts at zero."""
        self.tuned_ids, self.tuned_rows = ids, nnx.Param(jnp.zeros((len(ids), self.weight.shape[1]), jnp.float32))

    def embed(self, tokens: Array, dtype: DTypeLike) -> Array:
        """int `[...]` -> `[..., width]`. A shard contributes zeros for the ids that it does not hold."""
        rows = tokens.astype(jnp.int32) - self._first_id()
        found = self.weight[...].at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        found = self.axis.leave(found.astype(dtype))
        if not self.tuned_ids:
            return found
        matches = tokens[..., None] == jnp.asarray(self.tuned_ids)
        places = jnp.where(tuned := matches.any(axis=-1), matches.argmax(axis=-1), len(self.tuned_ids))
        own = self.tuned_rows[...].at[places].get(mode="fill", fill_value=0)
        return jnp.where(tuned[..., None], own.astype(dtype), found)

    def patch(self) -> Patch | None:
        """What the tuned rows change in this shard's part of the head."""
        if not self.tuned_ids:
            return None
        rows, weight = jnp.asarray(self.tuned_ids) - self._first_id(), lax.stop_gradient(self.weight[...])
        rows = jnp.where(rows >= 0, rows, len(weight))
        return Patch(rows, self.axis.enter(self.tuned_rows[...]) - weight.at[rows].get(mode="clip"))

    def masked_bias(self) -> Array:
        """`[rows]`: the head's bias, so low on padding that those ids get no probability and no gradient."""
        ids = self._first_id() + jnp.arange(self.weight.shape[0])
        return jnp.where(ids < self.vocab_size, jnp.float32(0) if self.bias is None else self.bias[...], MASKED)

    def _first_id(self) -> Array:
        return self.axis.index() * self.weight.shape[0]
