"""Matmuls in full float32. By default an NVIDIA GPU rounds their operands to TF32, and a TPU to bfloat16."""

import functools
from collections.abc import Callable
from typing import Any

import jax


def in_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that every matmul has full precision. JAX's own setting would hold for just one thread."""

    @functools.wraps(function)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **options)

    return wrapped
