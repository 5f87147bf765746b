"""Where the non-zeros of a sparse matrix are. Their values live apart, in one float32 array that can be trained."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax import Array
from numpy.typing import ArrayLike

from jsparse.kernels.csr_operands import MAX_SIDE, Bitmap, Pattern, Rows, smallest_indices

MAX_NNZ = 2**30


@jax.tree_util.register_pytree_with_keys_class
class CSRPattern(Pattern):
    """The positions of a matrix's entries, sorted by row and then by column, and those of its transpose.

    A pattern is a pytree of integer arrays whose shapes follow from `shape` and `nnz` alone. Pass it to a jitted
    function as an argument, and another pattern of the same shape and count compiles nothing new. Build one with the
    class methods or the `csr_from_*` functions, which check their input; the kernels trust it.
    """

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        """The keys are the names in checkpoints."""
        parts = {"rows": self.narrow_rows, "by_row": self.by_row, "by_column": self.by_column, "bitmap": self.bitmap}
        return [(jax.tree_util.GetAttrKey(name), part) for name, part in parts.items()], None

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.narrow_rows, self.by_row, self.by_column, self.bitmap), None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Sequence[Any]) -> "CSRPattern":
        return cls(*parts)

    def __repr__(self) -> str:
        if not hasattr(self.narrow_rows, "shape"):  # JAX also fills pytrees with specs and axis numbers.
            return f"CSRPattern({self.narrow_rows!r})"
        return f"CSRPattern(shape={self.shape}, nnz={self.nnz})"

    @staticmethod
    def from_coordinates(rows: ArrayLike, columns: ArrayLike, shape: Sequence[int]) -> "CSRPattern":
        """Take the entries at 0-based `rows` [n] and `columns` [n], in any order. A repeated position counts once."""
        return csr_from_coordinates(rows, columns, np.zeros(np.shape(rows)), shape)[0]

    @staticmethod
    def from_mask(mask: ArrayLike) -> "CSRPattern":
        """Take the entries where `mask` [rows, columns] is true. `weight[mask]` gives their values in order."""
        mask = checked_mask(mask)
        return CSRPattern.from_positions(np.flatnonzero(mask), mask.shape)

    @staticmethod
    def from_positions(positions: ArrayLike, shape: Sequence[int]) -> "CSRPattern":
        """Take the entries at `positions` [n] of the matrix flattened row by row."""
        rows, columns = np.divmod(np.asarray(positions), checked_size(shape, 0)[1])
        return CSRPattern.from_coordinates(rows, columns, shape)

    @staticmethod
    def random(key: Array, shape: Sequence[int], density: float) -> "CSRPattern":
        """Draw `count_at(density, shape)` entries uniformly, in memory proportional to that count."""
        nnz = count_at(density, shape)
        height, width = checked_size(shape, nnz)

        def on_host(positions: np.ndarray) -> CSRPattern:
            ones = np.ones(nnz, bool)
            return _build(scipy.sparse.csr_array((ones, np.divmod(positions, width)), shape=(height, width)))

        def draw(seed: ArrayLike) -> CSRPattern:
            return on_host(draw_positions(np.random.default_rng(np.asarray(seed)), height * width, nnz))

        seed = jax.random.key_data(key)
        if isinstance(seed, jax.core.Tracer):  # A model is being built under `jit`, `vmap` or `eval_shape`.
            return jax.pure_callback(draw, on_host(np.arange(nnz)), seed, vmap_method="sequential")
        return jax.device_put(draw(seed))

    def positions(self) -> np.ndarray:
        """Return the entries' places in the matrix flattened row by row, ascending, as int64 `[nnz]`."""
        return np.asarray(self.narrow_rows).astype(np.int64) * self.shape[1] + np.asarray(self.by_row.columns)

    def with_positions(self, positions: ArrayLike) -> "CSRPattern":
        """Return a pattern of this shape, with its entries at `positions` [n]."""
        return CSRPattern.from_positions(positions, self.shape)

    def to_scipy(self, values: ArrayLike) -> scipy.sparse.csr_array:
        """Return the matrix with `values` [nnz] at these positions. Zeros among them stay stored."""
        self.check_values(values)
        arrays = (
            np.array(values, np.float32),
            np.asarray(self.by_row.columns).astype(np.int32),
            np.array(self.by_row.offsets),
        )
        return scipy.sparse.csr_array(arrays, shape=self.shape)

    def check_values(self, values: Any) -> None:
        """Refuse anything but one real number for each entry."""
        if np.shape(values) != (self.nnz,):
            raise ValueError(f"values must have shape ({self.nnz},), one for each entry, not {np.shape(values)}")
        if np.iscomplexobj(values):
            raise ValueError("values are complex; keep the real part or the magnitude")


def csr_from_coordinates(
    rows: ArrayLike, columns: ArrayLike, values: ArrayLike, shape: Sequence[int]
) -> tuple[CSRPattern, Array]:
    """Build a pattern and float32 values [nnz] from 0-based `rows`, `columns` and `values`, each [n], in any order.

    Values at the same position are summed. Zeros keep their place in the pattern.
    """
    rows, columns, values = np.asarray(rows), np.asarray(columns), np.asarray(values)
    if rows.ndim != 1 or not rows.shape == columns.shape == values.shape:
        shapes = f"{rows.shape}, {columns.shape} and {values.shape}"
        raise ValueError(f"rows, columns and values must be vectors of one length, not of shapes {shapes}")
    height, width = checked_size(shape, len(rows))
    index = checked_indices("row", rows, height), checked_indices("column", columns, width)
    if np.iscomplexobj(values):
        raise ValueError("the values are complex; keep the real part or the magnitude")
    matrix = scipy.sparse.csr_array((values.astype(np.float64), index), shape=(height, width))
    pattern = _build(matrix)
    with np.errstate(over="ignore"):
        summed = matrix.data.astype(np.float32)
    if not np.isfinite(summed).all():
        first = np.argmin(np.isfinite(summed))
        raise ValueError(
            f"the value at row {pattern.rows[first]}, column {pattern.columns[first]} (counting from 0) is "
            f"{matrix.data[first]}, which is not finite in float32; replace or remove it"
        )
    return jax.device_put((pattern, summed))


def csr_from_scipy(matrix: Any) -> tuple[CSRPattern, Array]:
    """Convert a scipy sparse matrix in any format to a pattern and float32 values [nnz]. It is left as it is."""
    if not scipy.sparse.issparse(matrix):
        raise ValueError(
            f"matrix must be scipy sparse, not {type(matrix).__name__}; try scipy.sparse.csr_array(matrix)"
        )
    checked_size(matrix.shape, matrix.nnz)
    if hasattr(matrix, "check_format"):  # scipy converts the compressed formats without looking at their indices.
        matrix = matrix.copy()
        try:
            matrix.check_format(full_check=True)
        except ValueError as error:
            raise ValueError(f"the matrix has indices out of range or out of order ({error}); rebuild it") from None
    entries = matrix.tocoo()
    return csr_from_coordinates(entries.row, entries.col, entries.data, entries.shape)


def checked_size(shape: Sequence[int], nnz: int) -> tuple[int, int]:
    """Return `shape` as two ints, if a pattern can have that shape and `nnz` entries."""
    try:
        height, width = map(operator.index, shape)
    except (TypeError, ValueError):
        raise ValueError(f"shape must be two integers, rows and columns, not {shape!r}") from None
    if not (1 <= height <= MAX_SIDE and 1 <= width <= MAX_SIDE):
        raise ValueError(f"the size {height} x {width} is outside the limit of 1 to {MAX_SIDE:,} rows and columns")
    if nnz > MAX_NNZ:
        raise ValueError(f"{nnz:,} entries are beyond the limit of {MAX_NNZ:,}; split the matrix")
    return height, width


def count_at(density: float, shape: Sequence[int]) -> int:
    """Return the number of entries of a matrix at `density`: the nearest, but at least one unless the density is 0."""
    if not 0 <= density <= 1:
        raise ValueError(f"density must be between 0 and 1 (0.01 keeps 1% of the weights), not {density}")
    height, width = checked_size(shape, 0)
    return max(round(density * height * width), int(density > 0))


def draw_positions(rng: np.random.Generator, size: int, count: int) -> np.ndarray:
    """Draw `count` different numbers below `size`, ascending, in memory proportional to `count` and not to `size`."""
    return np.sort(rng.choice(size, count, replace=False, shuffle=False))


def checked_mask(mask: ArrayLike) -> np.ndarray:
    mask = np.asarray(mask)
    if mask.ndim != 2 or not np.isin(mask, (0, 1)).all():
        raise ValueError(f"mask must be a matrix of booleans, not {mask.dtype}{list(mask.shape)}; try `weight != 0`")
    return mask


def checked_indices(name: str, indices: ArrayLike, size: int) -> np.ndarray:
    indices = np.asarray(indices)
    if indices.size and indices.dtype.kind not in "iu":
        raise ValueError(f"{name} indices must be integers, not {indices.dtype}")
    outside = (indices < 0) | (indices >= size)
    if outside.any():
        raise ValueError(f"{name} index {indices[outside][0]} is out of range; it must be from 0 to {size - 1}")
    return indices.astype(np.int32)


def _build(matrix: scipy.sparse.csr_array) -> CSRPattern:
    """Return the pattern of a matrix whose entries are sorted and distinct, as arrays on the host."""
    offsets, columns = matrix.indptr, matrix.indices
    numbered = scipy.sparse.csr_array((np.arange(len(columns)), columns, offsets), shape=matrix.shape).tocsc()
    rows: Any = np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(offsets))
    height, width = matrix.shape
    by_row = Rows.build(offsets, columns, width)
    by_column = Rows.build(numbered.indptr, numbered.indices, height, numbered.data)
    return CSRPattern(smallest_indices(rows, height), by_row, by_column, Bitmap.build(rows, columns, matrix.shape))


def check_pattern(pattern: object) -> None:
    if not isinstance(pattern, CSRPattern):
        raise ValueError(f"pattern must be a CSRPattern, not {type(pattern).__name__}; see csr_from_scipy and load_csr")
