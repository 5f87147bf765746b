"""How parameters are cut among the tensor-parallel shards."""

import dataclasses
import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jsparse.names import dotted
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
        """Return `[shards, local]`: each shard's places in the whole array. Padding points past the end."""
        total = sum(self.parts)
        if self.copied:
            return np.tile(np.arange(total), (shards, 1))
        pieces = np.split(np.arange(total), np.cumsum(self.parts)[:-1])
        return np.hstack([np.pad(p, (0, -len(p) % shards), constant_values=total).reshape(shards, -1) for p in pieces])

    def to_sharded(self, whole: Any, shards: int) -> Any:
        """A NumPy array stays on the host."""
        return whole if self._keeps_order(shards) else self._take(whole, self.indices(shards).ravel())

    def to_unsharded(self, sharded: Any, shards: int) -> Any:
        if self._keeps_order(shards):
            return sharded
        _, first = np.unique(self.indices(shards), return_index=True)
        return self._take(sharded, first[: sum(self.parts)])

    def piece(self, unsharded: Array, axis: Axis) -> Array:
        """Return this shard's piece, inside `shard_map`."""
        if axis.size == 1:
            return unsharded
        return jnp.take(unsharded, jnp.asarray(self.indices(axis.size))[axis.index()], axis=self.dim, mode="clip")

    def gathered(self, piece: Array, axis: Axis) -> Array:
        """Assemble the unsharded array from every shard's piece, inside `shard_map`."""
        if axis.size == 1:
            return piece
        return self.to_unsharded(lax.all_gather(piece, axis.name, axis=self.dim, tiled=True), axis.size)

    def divides(self, shards: int) -> bool:
        """Whether the unsharded array can be spread over the shards as it is."""
        return sum(self.parts) % shards == 0

    def _keeps_order(self, shards: int) -> bool:
        """Whether the sharded form is the array itself. The split then serves arrays of other lengths too."""
        return shards == 1 or (len(self.parts) == 1 and not self.copied and self.divides(shards))

    def _take(self, array: Any, places: np.ndarray) -> Any:
        if np.array_equal(places, np.arange(array.shape[self.dim])):
            return array
        padding = [(0, int(dim == self.dim and places.max() >= size)) for dim, size in enumerate(array.shape)]
        return (np if isinstance(array, np.ndarray) else jnp).pad(array, padding).take(places, axis=self.dim)


class SplitModule(nnx.Module):
    """A module that is built at full size, and inside `shard_map` runs on the pieces that it is given."""

    def splits(self) -> dict[str, Split]:
        """Say how the module's own parameters are cut, by name. The others are the same on all shards."""
        return {}


def model_splits(model: nnx.Module) -> dict[str, Split]:
    """Collect the `splits` of all modules under the parameters' full names."""
    return {
        dotted(*path, name): split
        for path, module in nnx.iter_modules(model)
        if isinstance(module, SplitModule)
        for name, split in module.splits().items()
    }


def pieces(array: Array, parts: tuple[int, ...], dim: int = -1) -> list[Array]:
    """Cut a shard's array into its piece of each of `parts`, such as q, k and v, which lie end to end along `dim`."""
    return jnp.split(array, [end * array.shape[dim] // sum(parts) for end in itertools.accumulate(parts[:-1])], dim)
