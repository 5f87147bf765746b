"""A linear layer that stores, multiplies and trains only the non-zero blocks of its weight."""

from typing import Any, Self

import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import ArrayLike

from jsparse.kernels.dispatch import Implementation
from jsparse.sparse.block_matmul import block_linear
from jsparse.sparse.block_pattern import BlockPattern, check_block_pattern, checked_grid
from jsparse.sparse.layer import SparseLinear, checked_weight, largest
from jsparse.sparse.pattern import count_at


class BlockSparseLinear(SparseLinear[BlockPattern]):
    """`x @ W.T + bias` in the type of `x`, where the share `density` of the blocks of `W` [out, in] holds `values`.

    The blocks are drawn at random, and `values` is `[blocks, block_size, block_size]`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        density: float,
        block_size: int,
        use_bias: bool = True,
        implementation: Implementation | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        pattern = BlockPattern.random(rngs.params(), (out_features, in_features), block_size, density)
        self._initialise(pattern, (pattern.n_blocks, block_size, block_size), use_bias, rngs)
        self.implementation = implementation

    @classmethod
    def from_blocks(
        cls, pattern: BlockPattern, values: ArrayLike, bias: ArrayLike | None = None, **options: Any
    ) -> Self:
        """Return a layer with `values` [blocks, size, size] at `pattern` [out, in], and perhaps a `bias` [out].

        The one option is `implementation`.
        """
        check_block_pattern(pattern)
        return cls._with_values(pattern, values, bias, block_size=pattern.block_size, **options)

    @classmethod
    def from_dense(
        cls, weight: ArrayLike, bias: ArrayLike | None = None, *, density: float, block_size: int, **options: Any
    ) -> Self:
        """Keep the share `density` of the blocks of `weight` [out, in] with the largest norms; of equals, the first.

        An `nnx.Linear` stores `[in, out]`: pass `linear.kernel[...].T`. `options` are those of `from_blocks`.
        """
        weight = checked_weight(weight)
        grid = checked_grid(weight.shape, block_size)
        kept = largest(block_norms(weight, block_size).ravel(), count_at(density, grid))
        pattern = BlockPattern.from_positions(kept, weight.shape, block_size)
        return cls.from_blocks(pattern, pattern.values_of(weight), bias, **options)

    def multiply(self, x: Array) -> Array:
        return block_linear(x, self.values[...], self.pattern, implementation=self.implementation)


def block_norms(matrix: np.ndarray, size: int) -> np.ndarray:
    """Compute the Euclidean norm of each block: `[rows, columns]` -> `[rows / size, columns / size]`."""
    if size == 1:
        return np.abs(matrix)
    blocks = matrix.reshape(len(matrix) // size, size, matrix.shape[1] // size, size)
    return np.sqrt(np.square(blocks, dtype=np.float64).sum((1, 3)))
