"""Whether Mosaic runs a layer's dW or sparse dX, and with which tiles."""

import importlib
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np

from jsparse.kernels import dispatch

Kernel = Literal["dw", "dx"]
BLOCK = 64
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
        return sixteen_bits and not any(size % BLOCK for size in (self.tokens, self.n_in, self.chunk_size))

    @property
    def name(self) -> str:
        """Its key in the tile table."""
        return f"{self.tokens} {self.n_out} {self.n_in}"


def choose(kernel: Kernel, problem: Problem, implementation: str | None) -> str:
    """The back end. Unless named, it is Mosaic only where that was measured to be faster, or Triton is missing."""
    general = dispatch.resolve(implementation, problem.dtype)
    if implementation is None and problem.suits_mosaic and dispatch.on_hopper():
        return "mosaic" if _measured(kernel, problem).get("winner") == "mosaic" or general == "xla" else general
    return implementation or general


def chunk_backend(kernel: Kernel, problem: Problem, implementation: str | None) -> ModuleType:
    return importlib.import_module(f"jsparse.kernels.{choose(kernel, problem, implementation)}.chunk")


def mosaic_tiles(kernel: Kernel, problem: Problem) -> dict[str, Any]:
    return dispatch.one_a_core(_measured(kernel, problem).get("mosaic") or dispatch.tiles("chunk")[f"mosaic_{kernel}"])


def _measured(kernel: Kernel, problem: Problem) -> dict[str, Any]:
    """The card's entry for the nearest shape in reach, or an empty one."""
    entries = dispatch.tiles("chunk").get(f"{kernel}_by_shape", {}) if problem.suits_mosaic else {}
    gaps = {name: np.abs(np.log2(np.array(name.split(), float) / problem[:3])) for name in entries}
    near = [name for name in entries if gaps[name].max() <= np.log2(_REACH)]
    return entries[min(near, key=lambda name: gaps[name].sum())] if near else {}
