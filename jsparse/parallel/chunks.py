"""The chunks of a model as one tensor-parallel shard holds them. Chunk ids always follow the unsharded weights."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse.chunks.layout import ChunkLayout, Lines, Selection
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split


@dataclasses.dataclass(frozen=True)
class Places:
    """Like a `Split`, for an array that goes by chunk or by line of the pool.

    `find()` gives the place in the unsharded array of each row of the shards' arrays, end to end, and that array's
    length. A row that holds nothing points past the end.
    """

    find: Callable[[], tuple[Any, int]]
    dim = 0

    def to_sharded(self, unsharded: Array, shards: int) -> Array:
        return unsharded if shards == 1 else jnp.take(unsharded, self.find()[0], axis=0, mode="fill", fill_value=0)

    def to_unsharded(self, sharded: Array, shards: int) -> Array:
        if shards == 1:
            return sharded
        places, length = self.find()
        # Where several shards hold the same place, they hold the same values.
        return jnp.zeros_like(sharded, shape=(length, *sharded.shape[1:])).at[places].set(sharded, mode="drop")

    def divides(self, shards: int) -> bool:
        return False


class ShardChunks:
    """A shard has whole chunks of a column-parallel layer, and some columns of every chunk of a row-parallel one.

    Methods that take `shard` speak of this device without it, and must then run inside `shard_map`.
    """

    def __init__(self, layout: ChunkLayout, splits: Mapping[str, Split], axis: Axis) -> None:
        self.axis, self.layout = axis, layout
        layers, ids, copied = [], [], []
        for layer, first in zip(layout.layers, layout.offsets, strict=False):
            split = splits.get(layer.weight, Split(0, (layer.out_features,)))
            places = split.indices(axis.size)
            rows = places if split.dim == 0 else np.tile(np.arange(layer.out_features), (axis.size, 1))
            width = layer.in_features if split.dim == 0 else places.shape[1]
            layers.append(layer._replace(out_features=rows.shape[1], in_features=width))
            ids.append(first + rows[:, :: layout.chunk_size] // layout.chunk_size)
            copied.append(layer.bias is not None and layer.bias in splits and splits[layer.bias].copied)
        self.local = dataclasses.replace(layout, layers=tuple(layers))
        self.ids = np.hstack(ids).astype(np.int32)
        """`[shards, local chunks]`: the id of each chunk that a shard holds."""
        self._copied_bias = self.local.per_chunk(copied).astype(np.int32)

    def selection(self, active: Array, capacity: int, shard: Array | None = None) -> Selection:
        """Return a shard's part of the global choice `active`, bool `[chunks]`."""
        return Selection.from_mask(self.local, active if self.axis.name is None else active[self._ids(shard)], capacity)

    def counted_lines(self) -> Array:
        """Count each local chunk's lines in a norm. A copied bias counts on the first shard only."""
        return jnp.asarray(self.local.lines, jnp.int32) - self._copied_bias * (self.axis.index() > 0)

    def spread(self, local: Array) -> Array:
        """Spread `[local chunks, ...]` over `[chunks, ...]`, with zeros for the chunks of other shards."""
        if self.axis.name is None:
            return local
        zeros = jnp.zeros_like(local, shape=(self.layout.n_chunks, *local.shape[1:]))
        return zeros.at[self._ids()].set(local, unique_indices=True)

    def unsharded(self, lines: Lines, shard: Array | None = None) -> Lines:
        """Name the lines of a shard's pool by chunk id and by column of the whole weight."""
        own, whole = (
            jnp.asarray(self.local.per_chunk([layer.in_features for layer in layout.layers]), jnp.int32)[lines.chunk]
            for layout in (self.local, self.layout)
        )
        first = jnp.where(own < whole, own * (self.axis.index() if shard is None else shard), 0)
        column = jnp.where(lines.column < own, first + lines.column, whole)
        return Lines(self._ids(shard)[lines.chunk], column, lines.owned)

    def numbers_of(self, lines: Lines) -> Array:
        """Give each line a number that no other line of the model has, and that is the same on every mesh."""
        chunk, column, _ = self.unsharded(lines)
        return jnp.asarray(np.cumsum(self.layout.lines) - self.layout.lines, jnp.int32)[chunk] + column

    def directions(self, key: Array, rank: int) -> list[Array]:
        """Draw, for each layer, this shard's columns of a `[rank, in]` matrix of random signs."""
        signs = jax.random.rademacher(key, (rank, int(self.layout.lines.max())), jnp.float32)
        return [
            lax.dynamic_slice_in_dim(signs, own.in_features * self.axis.index() % whole.in_features, own.in_features, 1)
            for own, whole in zip(self.local.layers, self.layout.layers, strict=True)
        ]

    def squared_norms_from(self, projections: Sequence[Array]) -> Array:
        """Estimate the squared norms `[chunks]` without bias, from each layer's gradient times its `directions`."""
        rows = jnp.concatenate(projections)
        whole = self.axis.sum(self.spread(rows.reshape(self.local.n_chunks, -1)))
        return jnp.square(whole).sum(axis=1) / rows.shape[1]

    def _ids(self, shard: Array | None = None) -> Array:
        return jnp.asarray(self.ids)[self.axis.index() if shard is None else shard]
