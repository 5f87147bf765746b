"""A block-sparse matrix as the kernels walk it."""

import dataclasses
from typing import Any, Protocol, Self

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


class Blocks(Protocol):
    """What the kernels read of a `BlockPattern`."""

    @property
    def block_size(self) -> int: ...

    @property
    def grid(self) -> tuple[int, int]: ...

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def n_blocks(self) -> int: ...

    @property
    def density(self) -> float: ...

    @property
    def rows(self) -> Array: ...

    @property
    def columns(self) -> Array: ...

    @property
    def by_row(self) -> BlockRows: ...

    @property
    def by_column(self) -> BlockRows: ...
