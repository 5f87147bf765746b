"""Where the non-zero blocks of a matrix are. Their values live apart, in one array `[blocks, size, size]`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array
from numpy.typing import ArrayLike

from jsparse.kernels.block_operands import BlockRows, Blocks
from jsparse.kernels.xla.block import densify, sample
from jsparse.sparse.pattern import checked_indices, checked_mask, checked_size, count_at, csr_from_scipy

BLOCK_SIZES = (16, 32, 64, 128)
# Positions in the grid and in the values are int32.
MAX_NUMBERS = 2**31 - 1


@jax.tree_util.register_dataclass
class BlockPattern(Blocks):
    """The positions of a matrix's square blocks, sorted by row and then by column, and those of its transpose.

    A pattern is a pytree of int32 arrays whose shapes follow from `grid` and `n_blocks` alone. Pass it to a jitted
    function as an argument, and another pattern of the same shape and count compiles nothing new. Build one with the
    class methods or `blocks_from_scipy`. The class methods also work under `jit`, where they cannot check their input.
    """

    def __repr__(self) -> str:
        if not hasattr(self.rows, "shape"):  # JAX also fills pytrees with specs and axis numbers.
            return f"BlockPattern({self.rows!r})"
        return f"BlockPattern(shape={self.shape}, block_size={self.block_size}, n_blocks={self.n_blocks})"

    @staticmethod
    def from_mask(mask: ArrayLike, block_size: int, *, n_blocks: int | None = None) -> "BlockPattern":
        """Take the blocks where `mask` is true, which has one boolean for each block. Under `jit`, say how many are."""
        if isinstance(mask, jax.core.Tracer):
            if n_blocks is None or mask.ndim != 2:
                raise ValueError("under jit, mask must be a matrix, and n_blocks the number of its true elements")
            positions: Any = jnp.flatnonzero(mask, size=n_blocks)
        else:
            positions = np.flatnonzero(checked_mask(mask))
            if n_blocks not in (None, len(positions)):
                raise ValueError(f"n_blocks is {n_blocks}, but mask has {len(positions)} true elements")
        check_block_size(block_size)
        return BlockPattern.from_positions(positions, [side * block_size for side in np.shape(mask)], block_size)

    @staticmethod
    def from_positions(positions: ArrayLike, shape: Sequence[int], block_size: int) -> "BlockPattern":
        """Take the blocks at distinct `positions` [n] of the grid flattened row by row, in any order."""
        height, width = checked_grid(shape, block_size)
        if np.ndim(positions) != 1 or np.size(positions) * block_size**2 > MAX_NUMBERS:
            most = MAX_NUMBERS // block_size**2
            raise ValueError(f"positions must be a vector of at most {most:,}, not of shape {np.shape(positions)}")
        traced = isinstance(positions, jax.core.Tracer)
        at: Any = jnp.sort(positions) if traced else np.sort(checked_indices("block", positions, height * width))  # type: ignore[arg-type]
        if not traced and not np.diff(at).all():
            raise ValueError(f"positions must be distinct, but {at[np.argmin(np.diff(at))]} is repeated")
        rows, columns = divmod(at.astype("int32"), width)
        order = columns.argsort(stable=True)
        by_column = BlockRows.build(columns[order], rows[order], width, order)
        pattern = BlockPattern(rows, BlockRows.build(rows, columns, height), by_column, int(block_size))
        return pattern if traced else jax.device_put(pattern)

    @staticmethod
    def random(key: Array, shape: Sequence[int], block_size: int, density: float) -> "BlockPattern":
        """Draw the share `density` of the blocks of a matrix of `shape`, uniformly."""
        grid = checked_grid(shape, block_size)
        lots = _on_host(jax.random.bits(key, (grid[0] * grid[1],), jnp.uint32))
        return BlockPattern.from_positions(lots.argsort(stable=True)[: count_at(density, grid)], shape, block_size)

    def positions(self) -> Any:
        """Return the blocks' places `[blocks]` in the flattened grid, ascending.

        Outside `jit` they are a NumPy array.
        """
        return _on_host(self.rows) * self.grid[1] + _on_host(self.columns)

    def with_positions(self, positions: ArrayLike) -> "BlockPattern":
        """Return a pattern of this shape and block size, with its blocks at `positions` [n]."""
        return BlockPattern.from_positions(positions, self.shape, self.block_size)

    def to_dense(self, values: ArrayLike) -> Array:
        """Return the matrix with `values` [blocks, size, size] at these positions, and zeros elsewhere."""
        self.check_values(values)
        return densify(self, jnp.asarray(values))

    def values_of(self, matrix: ArrayLike) -> Array:
        """Return the blocks `[blocks, size, size]` of a dense `matrix` at these positions."""
        if np.shape(matrix) != self.shape:
            raise ValueError(f"matrix must have shape {self.shape}, not {np.shape(matrix)}")
        return sample(self, jnp.asarray(matrix))

    def to_scipy(self, values: ArrayLike) -> scipy.sparse.bsr_array:
        """Return the matrix with `values` [blocks, size, size] at these positions. Blocks of zeros stay stored."""
        self.check_values(values)
        offsets = np.searchsorted(self.rows, np.arange(self.grid[0] + 1))
        return scipy.sparse.bsr_array((np.array(values, np.float32), np.array(self.columns), offsets), shape=self.shape)

    def check_values(self, values: Any) -> None:
        """Refuse anything but one real matrix for each block."""
        shape = self.n_blocks, self.block_size, self.block_size
        if np.shape(values) != shape:
            raise ValueError(f"values must have shape {shape}, a matrix for each block, not {np.shape(values)}")
        if np.iscomplexobj(values):
            raise ValueError("values are complex; keep the real part or the magnitude")


def blocks_from_scipy(matrix: Any, block_size: int | None = None) -> tuple[BlockPattern, Array]:
    """Convert a scipy sparse matrix to a pattern and float32 values [blocks, size, size]: every block with an entry.

    `block_size` is by default that of a BSR matrix. Other formats need it.
    """
    entries, numbers = jax.device_get(csr_from_scipy(matrix))
    if block_size is None:
        block_size, width = getattr(matrix, "blocksize", (None, 0))
        if block_size != width:
            raise ValueError("the matrix is not in BSR format with square blocks; give block_size")
    width = checked_grid(matrix.shape, block_size)[1]
    (row, down), (column, across) = divmod(entries.rows, block_size), divmod(entries.columns, block_size)
    positions, block = np.unique(row * width + column, return_inverse=True)
    pattern = BlockPattern.from_positions(positions, matrix.shape, block_size)
    values = np.zeros((len(positions), block_size, block_size), np.float32)
    values[block, down, across] = numbers
    return pattern, jnp.asarray(values)


def check_block_size(block_size: object) -> None:
    if not isinstance(block_size, int | np.integer) or block_size not in BLOCK_SIZES:
        raise ValueError(f"block_size must be one of {', '.join(map(str, BLOCK_SIZES))}, not {block_size!r}")


def checked_grid(shape: Sequence[int], block_size: int) -> tuple[int, int]:
    """Return the rows and columns of blocks in a matrix of `shape`, if it can be cut into such blocks."""
    check_block_size(block_size)
    height, width = checked_size(shape, 0)
    if height % block_size or width % block_size:
        raise ValueError(f"both sides of a {height} x {width} matrix must be multiples of block_size {block_size}")
    if height * width // int(block_size) ** 2 > MAX_NUMBERS:
        raise ValueError(f"a {height} x {width} matrix has room for over {MAX_NUMBERS:,} blocks; split it")
    return height // block_size, width // block_size


def check_block_pattern(pattern: object) -> None:
    if not isinstance(pattern, BlockPattern):
        raise ValueError(f"pattern must be a BlockPattern, not {type(pattern).__name__}; see blocks_from_scipy")


def _on_host(array: Array) -> Any:
    """Copy `array` to NumPy, unless it is being traced. JAX would compile each small operation on it."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)
