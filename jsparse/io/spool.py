"""Tensors that must all be at hand together, though they need not fit in memory."""

import contextlib
import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

HELD_BYTES = 5 * 10**9
"""The most that an export holds in memory."""


def spooled(tensors: Iterable[tuple[str, np.ndarray]], beside: Path) -> dict[str, np.ndarray]:
    """Those past `HELD_BYTES` are mapped from a nameless file on the disk of `beside`, which goes when they do."""
    held, places, total = {}, {}, 0
    folder = next(parent for parent in beside.absolute().parents if parent.is_dir())
    with contextlib.ExitStack() as stack:
        file = functools.cache(lambda: stack.enter_context(tempfile.TemporaryFile(dir=folder)))
        for name, tensor in tensors:
            if (total := total + tensor.nbytes) <= HELD_BYTES:
                held[name] = tensor
            else:
                places[name] = tensor.shape, tensor.dtype, file().tell()
                file().write(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
        pages = np.memmap(file(), mode="r") if places else None
    return held | {name: np.ndarray(shape, dtype, pages, offset) for name, (shape, dtype, offset) in places.items()}
