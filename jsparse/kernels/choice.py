"""Which kernel runs a sparse matmul, and with which tiles, by the measurements in `tiles/`."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jsparse.kernels import dispatch
from jsparse.kernels.block_operands import Blocks
from jsparse.kernels.csr_operands import MAX_DENSE_ELEMENTS, Pattern, can_densify
from jsparse.kernels.xla.grouped import tiling

ChunkKernel = Literal["dw", "dx"]
BlockKernel = Literal["forward", "dx", "dw"]
Method = Literal["sparse", "dense"]

ATOM = 64
"""The rows of one wgmma, and the 16-bit numbers in one 128-byte swizzle."""
_REACH = 4  # A measurement speaks for shapes within this factor of its own, in every size.


class Problem(NamedTuple):
    """One layer's backward pass."""

    tokens: int
    n_out: int
    n_in: int
    chunk_size: int
    dtype: np.dtype
    sum_dtype: np.dtype = np.dtype("float32")

    @property
    def suits_mosaic(self) -> bool:
        """Whether TMA and wgmma take the operands as they are, without a padded copy."""
        sixteen_bits = self.dtype.itemsize == 2 and self.sum_dtype == np.float32
        return sixteen_bits and not any(size % ATOM for size in (self.tokens, self.n_in, self.chunk_size))

    @property
    def name(self) -> str:
        """Its key in the tile table."""
        return f"{self.tokens} {self.n_out} {self.n_in}"


def chunk_backend_name(kernel: ChunkKernel, problem: Problem, implementation: str | None) -> str:
    """Choose a back end.

    Unless one is named, Mosaic runs only where it was measured to be faster, or Triton is missing.
    """
    general = dispatch.resolve(implementation, problem.dtype)
    if implementation is None and problem.suits_mosaic and dispatch.on_hopper():
        return "mosaic" if _measured(kernel, problem).get("winner") == "mosaic" or general == "xla" else general
    return implementation or general


def chunk_backend(kernel: ChunkKernel, problem: Problem, implementation: str | None) -> ModuleType:
    return dispatch.kernel_module(chunk_backend_name(kernel, problem, implementation), "chunk")


def mosaic_tiles(kernel: ChunkKernel, problem: Problem) -> dict[str, Any]:
    return dispatch.limit_programs(
        _measured(kernel, problem).get("mosaic") or dispatch.tiles("chunk")[f"mosaic_{kernel}"]
    )


def _measured(kernel: ChunkKernel, problem: Problem) -> dict[str, Any]:
    """Return the card's entry for the nearest shape in reach, or an empty one."""
    entries = dispatch.tiles("chunk").get(f"{kernel}_by_shape", {}) if problem.suits_mosaic else {}
    gaps = {name: np.abs(np.log2(np.array(name.split(), float) / problem[:3])) for name in entries}
    near = [name for name in entries if gaps[name].max() <= np.log2(_REACH)]
    return entries[min(near, key=lambda name: gaps[name].sum())] if near else {}


def block_backend_name(kernel: BlockKernel, pattern: Blocks, x: Array, implementation: str | None) -> str:
    """Choose a back end for activations like `x`: by default the card's winner at the nearest measured density.

    Without a measurement it is the table's `unmeasured`. What `x` or the card rules out falls to XLA.
    """
    general, table = dispatch.resolve(implementation), dispatch.tiles("block")
    if implementation is not None:
        return implementation
    if x.dtype.itemsize != 2 or dispatch.partitioned(x):
        return "xla"
    winners = table.get(f"winner_{kernel}_{pattern.block_size}")
    if winners:
        name = winners[min(winners, key=lambda density: abs(math.log(float(density) / pattern.density)))]
    else:
        name = table["unmeasured"]
    if name == "mosaic" and dispatch.on_hopper() and len(x) % ATOM == 0:
        return name
    return "xla" if name == "xla" else general


def block_backend(kernel: BlockKernel, pattern: Blocks, x: Array, implementation: str | None) -> ModuleType:
    return dispatch.kernel_module(block_backend_name(kernel, pattern, x, implementation), "block")


def block_tiles(backend: str, kernel: BlockKernel, block_size: int, dtype: np.dtype) -> dict[str, Any]:
    """Return the tiles that were tuned for the card and the block size, or else ones that fit every size."""
    table, name = dispatch.tiles("block"), f"{backend}_{kernel}"
    variant = block_size if dtype.itemsize == 2 else "float32"  # That takes more shared memory, and is not tuned.
    tiles = table.get(f"{name}_{variant}", table[name])
    return dispatch.limit_programs(tiles) if backend == "mosaic" else tiles


def grouped_backend_name(dtype: DTypeLike, widths: Sequence[int], implementation: str | None) -> str:
    """Choose a back end for the grouped matmuls of experts whose matrices have these `widths`."""
    dispatch.resolve(implementation)
    wanted = implementation == "mosaic" or (implementation is None and dispatch.on_hopper())
    return "mosaic" if wanted and np.dtype(dtype).name == "bfloat16" and not any(n % ATOM for n in widths) else "xla"


def grouped_tiling(backend: str, rows: int, groups: int) -> tuple[int, int]:
    """Return the number and the height of the tiles in which `backend` takes `rows`."""
    return tiling(rows, groups, [dispatch.tiles("grouped")["height"]]) if backend == "mosaic" else tiling(rows, groups)


def choose_method(
    pattern: Pattern, tokens: int, dtype: DTypeLike, *, implementation: str | None = None, method: str | None = None
) -> str:
    """Return `method` if it is given, else the CSR method that was measured to be faster, forward plus backward."""
    if method not in (None, *get_args(Method)):
        raise ValueError(f"method must be None or one of {get_args(Method)}, not {method!r}")
    if can_densify(pattern.shape):
        dense_wins = pattern.density > crossover(pattern.shape, tokens, dtype, implementation)
        return method or ("dense" if dense_wins else "sparse")
    if method == "dense":
        raise ValueError(
            f"method='dense' would fill in a {pattern.shape[0]} x {pattern.shape[1]} matrix, and the limit is "
            f"{MAX_DENSE_ELEMENTS:,} elements; leave method out"
        )
    return "sparse"


def crossover(shape: Sequence[int], tokens: int, dtype: DTypeLike, implementation: str | None = None) -> float:
    """Return the density above which the dense method is faster on the target device.

    The table holds it for a grid of square matrices and token counts. Between them it is interpolated in
    logarithms, and beyond them it is that of the nearest edge. A back end that was never measured takes XLA's.
    """
    tables = dispatch.tiles("csr")
    table = tables.get(f"{dispatch.resolve(implementation)}_crossover", tables["xla_crossover"])
    by_side = [_interpolate(max(tokens, 1), table["tokens"], row) for row in table[np.dtype(dtype).name]]
    return _interpolate(math.sqrt(math.prod(shape)), table["sides"], by_side)


def _interpolate(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    return math.exp(np.interp(math.log(x), np.log(xs), np.log(ys)))
