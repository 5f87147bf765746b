"""The sparse matrices of a `GPT`: which they are, their layers, and their dense form.

A *cell* is what stays or goes as one: a block, or a single weight. Cells are numbered row by row.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec as P

from jsparse.config.pruning import WEIGHT_BLOCKS, Pruning
from jsparse.sparse.block_layer import BlockSparseLinear
from jsparse.sparse.block_pattern import BlockPattern
from jsparse.sparse.layer import Connectivity, CSRLinear
from jsparse.sparse.pattern import CSRPattern, count_at

_LAYERS = {"mlp": r"(blocks\.\d+\.mlp\.c_\w+)\.weight", "all": r"(blocks\.\d+\.(?:mlp|attn)\.c_\w+)\.weight"}


class Mask(nnx.Variable):
    """uint8: a bit for each cell, as `packbits` orders them. The layer's pattern is built from it."""


class _Replicated(Connectivity):
    """Under a mesh, `nnx.eval_shape` takes a variable that names no sharding for one array, and a pattern is many."""

    sharding = P()


@dataclasses.dataclass(frozen=True)
class SparseMatrix:
    """The matrix `[out, in]` of the layer at the dotted path `layer`. Its methods take NumPy's arrays or JAX's."""

    layer: str
    shape: tuple[int, ...]
    block: int
    density: float

    @property
    def weight(self) -> str:
        """The matrix's name in the dense model."""
        return f"{self.layer}.weight"

    @property
    def values(self) -> str:
        return f"{self.layer}.values"

    @property
    def mask(self) -> str:
        return f"{self.layer}.mask"

    @property
    def grid(self) -> tuple[int, int]:
        return self.shape[0] // self.block, self.shape[1] // self.block

    @property
    def cells(self) -> int:
        return math.prod(self.grid)

    @property
    def count(self) -> int:
        """The number of cells that are not zero."""
        return count_at(self.density, self.grid)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the arrays that stand in for `weight`."""
        return {self.values: (self.count, *self._cell), self.mask: (-(-self.cells // 8),)}

    def cut(self, matrix: Any) -> Any:
        """Cut `[out, in]` into `[cells, block, block]`, or into `[cells]` of single weights."""
        return matrix.reshape(self.grid[0], self.block, -1, self.block).swapaxes(1, 2).reshape(-1, *self._cell)

    def joined(self, cells: Any) -> Any:
        """Undo `cut`."""
        return cells.reshape(*self.grid, self.block, self.block).swapaxes(1, 2).reshape(self.shape)

    def spread(self, by_cell: Any) -> Any:
        """Repeat a value for each cell, `[cells]`, over the matrix `[out, in]`."""
        return by_cell.reshape(self.grid).repeat(self.block, axis=0).repeat(self.block, axis=1)

    def sizes(self, cells: Any) -> Any:
        """Return numbers `[n]` that rank `n` cells as their Euclidean norms do."""
        return abs(cells) if self.block == 1 else (cells * cells).sum(axis=(1, 2))

    def occupied(self, mask: Any) -> Any:
        """Unpack the bits into bool `[cells]`."""
        return _library(mask).unpackbits(mask, count=self.cells).astype(bool)

    def stored(self, matrix: Any, occupied: Any) -> dict[str, Any]:
        """Return the values and the mask of the `count` cells of `matrix` that are `occupied`."""
        return {
            self.values: self.cut(matrix)[self.positions(occupied)],
            self.mask: _library(occupied).packbits(occupied),
        }

    def positions(self, occupied: Any) -> Any:
        return np.flatnonzero(occupied) if _library(occupied) is np else jnp.flatnonzero(occupied, size=self.count)

    def dense(self, arrays: Mapping[str, Any]) -> Any:
        """Build the matrix with its zeros, from the values and the mask among `arrays`."""
        values, positions = arrays[self.values], self.positions(self.occupied(arrays[self.mask]))
        cells = _library(values).zeros_like(values, shape=(self.cells, *self._cell))
        if not isinstance(cells, np.ndarray):
            return self.joined(cells.at[positions].set(values, indices_are_sorted=True, unique_indices=True))
        cells[positions] = values
        return self.joined(cells)

    def pattern(self, mask: np.ndarray) -> BlockPattern | CSRPattern:
        grid = self.occupied(mask).reshape(self.grid)
        return CSRPattern.from_mask(grid) if self.block == 1 else BlockPattern.from_mask(grid, self.block)

    @property
    def _cell(self) -> tuple[int, ...]:
        return () if self.block == 1 else (self.block, self.block)


def sparse_matrices(shapes: Mapping[str, tuple[int, ...]], pruning: Pruning) -> list[SparseMatrix]:
    """Find the matrices that `pruning` thins out, among the `shapes` of the dense model's parameters."""
    if pruning.prunes and "blocks.0.mlp.router.weight" in shapes:
        raise ValueError("a mixture of experts cannot be pruned; leave out `weight_density`, or take a dense model")
    found = filter(None, (re.fullmatch(_LAYERS[pruning.sparse_layers], name) for name in shapes if pruning.prunes))
    matrices = [SparseMatrix(name[1], shapes[name[0]], pruning.weight_block, pruning.weight_density) for name in found]
    sides = sorted({side for matrix in matrices for side in matrix.shape})
    common = math.gcd(*sides)
    if common % pruning.weight_block:
        raise ValueError(
            f"`weight_block` {pruning.weight_block} does not divide the sides of the sparse matrices "
            f"({', '.join(map(str, sides))}); use one of {', '.join(str(b) for b in WEIGHT_BLOCKS if common % b == 0)}"
        )
    return matrices


def sparse_linear(pruning: Pruning, in_features: int, out_features: int, **options: Any) -> nnx.Module:
    """Build a layer for the `GPT`'s linear factory. Its `mask` and its pattern are yet to be filled."""
    block, options = pruning.weight_block, options | {"density": pruning.weight_density}
    if block == 1:
        layer: Any = CSRLinear(in_features, out_features, **options)
    else:
        layer = BlockSparseLinear(in_features, out_features, block_size=block, **options)
    matrix = SparseMatrix("", (out_features, in_features), block, pruning.weight_density)
    layer.connectivity = _Replicated(layer.pattern)
    layer.mask = Mask(jnp.zeros(matrix.shapes[matrix.mask], jnp.uint8))
    return layer


def _library(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp
