"""Bringing large arrays from a GPU to NumPy while the loop waits."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax import Array, lax

from jsparse.layers.stacks import is_on_host, to_numpy
from jsparse.parallel.mesh import ON_HOST
from jsparse.training.quantized import COPY_THREADS

_LEAST_BYTES, _PIECE_BYTES = 2**24, 2**27


def fetch_between_steps(array: Array) -> np.ndarray:
    """Do as `to_numpy`, which on a GPU is bound by one thread's page faults.

    Here the array crosses in pieces to pinned memory, from which threads copy it. The pieces are cut on the device, so
    they would wait behind any step, and must not meet a program's first call (see `call_alone`).
    """
    if array.nbytes < _LEAST_BYTES or is_on_host(array) or not _is_on_one_gpu(array):
        return to_numpy(array)
    whole, pinned = np.empty(array.shape, array.dtype), array.sharding.with_memory_kind(ON_HOST)
    rows = math.ceil(len(whole) / math.ceil(whole.nbytes / _PIECE_BYTES))
    with ThreadPoolExecutor(COPY_THREADS) as threads:
        for first in range(0, len(whole), rows):
            start = min(first, len(whole) - rows)  # Pieces of one size need one program.
            piece = jax.device_put(array if rows == len(whole) else _rows(array, start, rows), pinned)
            list(threads.map(np.copyto, _shares(whole[start : start + rows]), _shares(np.asarray(piece))))
    return whole


def _is_on_one_gpu(array: Array) -> bool:
    return [device.platform for device in array.devices()] == ["gpu"]


@functools.partial(jax.jit, static_argnums=2)
def _rows(array: Array, start: int, count: int) -> Array:
    return lax.dynamic_slice_in_dim(array, start, count)


def _shares(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array.reshape(-1).view(np.uint8), COPY_THREADS)
