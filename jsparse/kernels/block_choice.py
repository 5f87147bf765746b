"""Which back end runs a block-sparse product, and with which tiles."""

import importlib
import math
from types import ModuleType
from typing import Any, Literal

import numpy as np
from jax import Array

from jsparse.kernels import dispatch
from jsparse.kernels.block_rows import Blocks
from jsparse.kernels.chunk_choice import BLOCK

Kernel = Literal["forward", "dx", "dw"]


def choose(kernel: Kernel, pattern: Blocks, x: Array, implementation: str | None) -> str:
    """The back end for activations like `x`. Unless named, it is the card's winner at the nearest measured density.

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
    if name == "mosaic" and dispatch.on_hopper() and len(x) % BLOCK == 0:
        return name
    return "xla" if name == "xla" else general


def block_backend(kernel: Kernel, pattern: Blocks, x: Array, implementation: str | None) -> ModuleType:
    return importlib.import_module(f"jsparse.kernels.{choose(kernel, pattern, x, implementation)}.block")


def block_tiles(back_end: str, kernel: Kernel, block_size: int, dtype: np.dtype) -> dict[str, Any]:
    """Those that were tuned for the card and the block size, or else ones that fit every size."""
    table, name = dispatch.tiles("block"), f"{back_end}_{kernel}"
    if dtype.itemsize != 2:  # This takes more shared memory, and is not tuned.
        return table.get(f"{name}_float32", table[name])
    return table.get(f"{name}_{block_size}", table[name])
