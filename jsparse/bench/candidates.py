"""How a tuner compiles and checks kernels that may never have run."""

import contextlib
import faulthandler
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jsparse.bench.kernel_time import Job
from jsparse.kernels import dispatch

HANG_SECONDS = 20


def start_compiling(threads: ThreadPoolExecutor, job: Job) -> Future:
    """Lowering holds Python's lock, so it stays in this thread while the others compile."""
    try:
        lowered = jax.jit(job.function).lower(*job.args)
    except Exception as error:  # One candidate's failure must not cost the whole run.
        failed: Future = Future()
        failed.set_exception(error)
        return failed
    return threads.submit(lowered.compile, dispatch.compiler_options(dispatch.target()[0]))


def fault_of(program: Future, reference: Any, cases: Mapping[str, Sequence[Any]], tolerance: float) -> str | None:
    """Say what is wrong with a candidate on the named arguments. `tolerance` is a share of the largest element."""
    if program.exception():
        return f"FAILED to compile: {str(program.exception())[:500]}"
    for name, args in cases.items():
        want = reference(*args)
        with _exit_if_hung():
            got, again = jax.block_until_ready([program.result()(*args) for _ in range(2)])
        error, scale, drift = map(float, _differences(got, again, want))
        if not (error <= tolerance * scale and drift == 0):
            return f"WRONG with {name}: off by {error:.3g} of {scale:.3g}, and by {drift:.3g} between two runs"
    return None


@jax.jit
def _differences(*arrays: Array) -> list[Array]:
    got, again, want = (array.astype(jnp.float32) for array in arrays)
    return [jnp.nan_to_num(jnp.abs(x), nan=jnp.inf).max() for x in (got - want, want, got - again)]


@contextlib.contextmanager
def _exit_if_hung() -> Iterator[None]:
    """A kernel that waits on a barrier for ever cannot be interrupted, only ended with its process."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
