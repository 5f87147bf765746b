"""The chunks of a model as one tensor-parallel shard holds them. Chunk ids always follow the unsharded weights."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.layouts.chunks import ChunkLayout, Selection
from jsparse.parallel.axis import Axis
from jsparse.parallel.split import Split


class ShardChunks:
    """A shard has whole chunks of a column-parallel layer, and some columns of every chunk of a row-parallel one."""

    def __init__(self, layout: ChunkLayout, splits: Mapping[str, Split], axis: Axis) -> None:
        self.axis, self.n_chunks = axis, layout.n_chunks
        layers, ids, copied = [], [], []
        for layer, first in zip(layout.layers, layout.offsets, strict=False):
            split = splits[layer.weight]
            places = split.indices(axis.size)
            rows = places if split.dim == 0 else np.tile(np.arange(layer.out_features), (axis.size, 1))
            width = layer.in_features if split.dim == 0 else places.shape[1]
            layers.append(layer._replace(out_features=rows.shape[1], in_features=width))
            ids.append(first + rows[:, :: layout.chunk_size] // layout.chunk_size)
            copied.append(layer.bias is not None and splits[layer.bias].copied)
        self.local = dataclasses.replace(layout, layers=tuple(layers))
        self.ids = np.hstack(ids).astype(np.int32)
        """`[shards, local chunks]`: the id of each chunk that a shard holds."""
        self._copied_bias = self.local.per_chunk(copied).astype(np.int32)

    def selection(self, active: Array, capacity: int) -> Selection:
        """This shard's part of the global choice `active`, bool `[chunks]`."""
        return Selection.from_mask(self.local, active if self.axis.name is None else active[self._own_ids()], capacity)

    def counted_lines(self) -> Array:
        """`[local chunks]`: each chunk's lines that count in a norm. A copied bias counts on the first shard only."""
        return jnp.asarray(self.local.lines, jnp.int32) - self._copied_bias * (self.axis.index() > 0)

    def spread(self, local: Array) -> Array:
        """`[local chunks]` -> `[chunks]`, with zeros for the chunks of other shards."""
        if self.axis.name is None:
            return local
        return jnp.zeros_like(local, shape=self.n_chunks).at[self._own_ids()].set(local, unique_indices=True)

    def _own_ids(self) -> Array:
        return jnp.asarray(self.ids)[self.axis.index()]
