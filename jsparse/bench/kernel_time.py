"""How long the device works on one call."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax


def kernel_microseconds(function: Callable[..., Any], *args: Any, repeats: int = 9) -> float:
    """The median time of `function(*args)` after a warm-up. The function is jitted, unless it already is.

    On a GPU this is the sum of the call's kernels as CUPTI reports them, without the gaps between launches. On other
    devices it is wall time. Arguments are used again in every repeat, so they must not be donated.
    """
    if not isinstance(function, jax.stages.Wrapped | jax.stages.Compiled):
        function = jax.jit(function)
    if jax.default_backend() == "gpu":
        from jax.experimental.mosaic.gpu import profiler

        _, milliseconds = profiler.Cupti(finalize=False).measure(function, iterations=max(repeats, 2))(*args)
        return 1e3 * statistics.median(milliseconds or [0.0])

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        return time.perf_counter() - start

    once()
    return 1e6 * statistics.median(once() for _ in range(repeats))
