"""How one parameter is cut among the tensor-parallel shards."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsparse.parallel.axis import Axis


@dataclasses.dataclass(frozen=True)
class Split:
    """Along `dim` the array is a row of `parts` (q, k and v, say), and each shard takes its piece of every part.

    The sharded form lays the shards' pieces end to end, so that it splits into contiguous blocks. A part that the
    shards do not divide is padded with zeros. With `copied`, every shard holds it all, and the first counts.
    """

    dim: int
    parts: tuple[int, ...]
    copied: bool = False

    def indices(self, shards: int) -> np.ndarray:
        """`[shards, local]`: the places in the whole array that each shard holds. Padding points past the end."""
        total = sum(self.parts)
        if self.copied:
            return np.tile(np.arange(total), (shards, 1))
        pieces = np.split(np.arange(total), np.cumsum(self.parts)[:-1])
        return np.hstack([np.pad(p, (0, -len(p) % shards), constant_values=total).reshape(shards, -1) for p in pieces])

    def to_sharded(self, whole: Any, shards: int) -> Any:
        """A NumPy array stays on the host."""
        return whole if shards == 1 else self._take(whole, self.indices(shards).ravel())

    def to_unsharded(self, sharded: Any, shards: int) -> Any:
        if shards == 1:
            return sharded
        _, first = np.unique(self.indices(shards), return_index=True)
        return self._take(sharded, first[: sum(self.parts)])

    def piece(self, unsharded: Array, axis: Axis) -> Array:
        """This shard's piece, inside `shard_map`."""
        if axis.size == 1:
            return unsharded
        return jnp.take(unsharded, jnp.asarray(self.indices(axis.size))[axis.index()], axis=self.dim, mode="clip")

    def gathered(self, piece: Array, axis: Axis) -> Array:
        """The unsharded array from every shard's piece, inside `shard_map`."""
        if axis.size == 1:
            return piece
        return self.to_unsharded(lax.all_gather(piece, axis.name, axis=self.dim, tiled=True), axis.size)

    def divides(self, shards: int) -> bool:
        """Whether the unsharded array can be spread over the shards as it is."""
        return sum(self.parts) % shards == 0

    def _take(self, array: Any, places: np.ndarray) -> Any:
        if np.array_equal(places, np.arange(array.shape[self.dim])):
            return array
        padding = [(0, int(dim == self.dim and places.max() >= size)) for dim, size in enumerate(array.shape)]
        return (np if isinstance(array, np.ndarray) else jnp).pad(array, padding).take(places, axis=self.dim)
