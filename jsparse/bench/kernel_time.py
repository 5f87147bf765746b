"""How long the device works on one call."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jsparse.kernels import dispatch


class Job(NamedTuple):
    """A function to time, and its arguments."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


def time_jobs(jobs: Sequence[Job]) -> list[float]:
    """Measure each job in microseconds. All are compiled side by side first, and then timed one at a time."""
    options = dispatch.compiler_options(dispatch.target()[0])
    lowered = (jax.jit(job.function).lower(*job.args) for job in jobs)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        compiled = list(threads.map(lambda program: program.compile(options), lowered))
    calls = [(program, *job.args) for program, job in zip(compiled, jobs, strict=True)]
    if jax.default_backend() == "gpu":
        return [kernel_microseconds(*call) for call in calls]
    # By the clock, other programs get in the way for seconds on end. So the jobs take turns, and each keeps its best.
    return np.min([[kernel_microseconds(*call, repeats=1) for call in calls] for _ in range(5)], axis=0).tolist()


def normal(shape: tuple[int, ...], dtype: DTypeLike, seed: int = 0) -> Array:
    """Draw a random operand, since a GPU multiplies zeros faster. The host draws it, which compiles nothing."""
    return jax.device_put(np.resize(_pool_of_normals(np.dtype(dtype), seed), shape))


@functools.cache
def _pool_of_normals(dtype: np.dtype, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(1_000_003, np.float32).astype(dtype)


def kernel_microseconds(function: Callable[..., Any], *args: Any, repeats: int = 9) -> float:
    """Return the median time of `function(*args)` after a warm-up. The function is jitted, unless it already is.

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
