"""Slices that keep the layers' kernels alike.

XLA compiles kernels that are the same only once. But it fuses a slice into the kernel that reads it, and with its
offset, so every layer that took its own part of a shared array would get kernels of its own.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax


def split(array: Array, sizes: Sequence[int]) -> list[Array]:
    """Split `array` along the first axis, with the offsets hidden from the compiler."""
    return list(_split(array, tuple(sizes)))


def unstack(array: Any) -> list[Any]:
    """Split `array` into single rows, as `split` does. A NumPy array stays on the host."""
    return list(array if isinstance(array, np.ndarray) else _unstack(array))


@jax.jit(static_argnums=1)
def _split(array: Array, sizes: tuple[int, ...]) -> list[Array]:
    offsets = lax.optimization_barrier([np.uint32(offset) for offset in itertools.accumulate(sizes[:-1], initial=0)])
    return [lax.dynamic_slice_in_dim(array, offset, size) for offset, size in zip(offsets, sizes, strict=True)]


@jax.jit
def _unstack(array: Array) -> list[Array]:
    return [lax.squeeze(row, [0]) for row in _split(array, (1,) * len(array))]
