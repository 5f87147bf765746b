"""Whether a CSR product walks the non-zeros, or fills in the zeros and uses the dense matrix units."""

import math
from collections.abc import Sequence
from typing import Literal, get_args

import numpy as np
from jax.typing import DTypeLike

from jsparse.kernels.csr_bitmap import MAX_DENSE_ELEMENTS, can_densify
from jsparse.kernels.csr_operand import Pattern
from jsparse.kernels.dispatch import resolve, tiles

Method = Literal["sparse", "dense"]


def choose_method(
    pattern: Pattern, tokens: int, dtype: DTypeLike, *, implementation: str | None = None, method: str | None = None
) -> str:
    """`method` if it is given, else the one that was measured to be faster, forward plus backward."""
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
    """The density above which the dense method is faster on the target device.

    The table holds it for a grid of square matrices and token counts. Between them it is interpolated in
    logarithms, and beyond them it is that of the nearest edge. A back end that was never measured takes XLA's.
    """
    tables = tiles("csr")
    table = tables.get(f"{resolve(implementation)}_crossover", tables["xla_crossover"])
    by_side = [_interpolate(max(tokens, 1), table["tokens"], row) for row in table[np.dtype(dtype).name]]
    return _interpolate(math.sqrt(math.prod(shape)), table["sides"], by_side)


def _interpolate(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    return math.exp(np.interp(math.log(x), np.log(xs), np.log(ys)))
