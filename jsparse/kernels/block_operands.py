"""A block-sparse matrix as the kernels walk it."""

import dataclasses
from typing import Any, Self

import jax
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class BlockRows:
    """The rows of blocks of a matrix or of its transpose. Every array is int32, and counts in blocks."""

    spans: Array
    """`[3, rows]`: row, first block and number of blocks. The longest rows come first, so short ones fill the gaps."""
    columns: Array
    """`[blocks]`: each block's column, ascending within a row."""
    permutation: Array | None
    """`[blocks]`: where each block lies in `values`; `None` if the blocks are in that order already."""

    @property
    def count(self) -> int:
        return self.spans.shape[-1]

    @classmethod
    def build(cls, rows: Any, columns: Any, count: int, permutation: Any = None) -> Self:
        """Group blocks that lie at ascending `rows` [blocks] into `count` rows. NumPy arrays stay on the host."""
        xp = rows.__array_namespace__()
        offsets = xp.searchsorted(rows, xp.arange(count + 1))
        lengths = xp.diff(offsets)
        order = xp.argsort(-lengths, stable=True)
        spans = xp.stack([order, offsets[order], lengths[order]])
        return cls(*jax.tree.map(lambda array: array.astype("int32"), (spans, columns, permutation)))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Blocks:
    """What the kernels read of a `BlockPattern`."""

    rows: Array
    """`[blocks]`: each block's row in the grid."""
    by_row: BlockRows
    by_column: BlockRows
    block_size: int = dataclasses.field(metadata={"static": True})

    @property
    def columns(self) -> Array:
        """`[blocks]`: each block's column in the grid."""
        return self.by_row.columns

    @property
    def grid(self) -> tuple[int, int]:
        """The shape, counted in blocks."""
        return self.by_row.count, self.by_column.count

    @property
    def shape(self) -> tuple[int, int]:
        return self.grid[0] * self.block_size, self.grid[1] * self.block_size

    @property
    def n_blocks(self) -> int:
        return self.rows.shape[-1]

    @property
    def nnz(self) -> int:
        return self.n_blocks * self.block_size**2

    @property
    def density(self) -> float:
        return self.n_blocks / (self.grid[0] * self.grid[1])
