"""Forward plus backward time of `csr_linear`, beside a dense layer and `jax.experimental.sparse`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental import sparse
from jax.typing import DTypeLike

from jsparse.bench.kernel_time import Job, normal, time_jobs
from jsparse.kernels.choice import choose_method
from jsparse.kernels.csr_operands import can_densify
from jsparse.kernels.dispatch import on_nvidia
from jsparse.sparse.matmul import csr_linear
from jsparse.sparse.pattern import CSRPattern

# `jax.experimental.sparse` can make float32 temporaries of non-zeros times tokens. Beyond this many it is left out.
MAX_PEER_ELEMENTS = 2**28
# The dense peer is timed on larger matrices than the dense method accepts, if it has a GPU to do it.
MAX_GPU_DENSE_ELEMENTS = 2**30


@dataclasses.dataclass(frozen=True)
class Result:
    """One matrix. `microseconds` holds each contender that could run; `csr_linear` is the layer as users call it."""

    name: str
    shape: tuple[int, int]
    nnz: int
    density: float
    method: str
    microseconds: dict[str, float]


def measure(
    matrices: Sequence[tuple[str, CSRPattern]], tokens: int, dtype: DTypeLike, *, detail: bool = False
) -> list[Result]:
    """Time each named pattern with random values. `detail` adds both methods and the feature-major layout."""
    jobs = [_contenders(pattern, tokens, dtype, detail) for _, pattern in matrices]
    times = iter(time_jobs([job for contenders in jobs for job in contenders.values()]))
    results = []
    for (name, pattern), contenders in zip(matrices, jobs, strict=True):
        timed = {contender: next(times) for contender in contenders}
        results.append(
            Result(name, pattern.shape, pattern.nnz, pattern.density, choose_method(pattern, tokens, dtype), timed)
        )
    return results


def layer_job(pattern: CSRPattern, tokens: int, dtype: DTypeLike, **options: Any) -> Job:
    """y, dX and dValues through the public `csr_linear`, called with `options`."""
    x, dy = _activations(pattern, tokens, dtype, options.get("feature_major", False))
    values = normal((pattern.nnz,), "float32")
    return Job(functools.partial(both_passes, functools.partial(csr_linear, **options)), (dy, x, values, pattern))


def _contenders(pattern: CSRPattern, tokens: int, dtype: DTypeLike, detail: bool) -> dict[str, Job]:
    jobs = {"csr_linear": layer_job(pattern, tokens, dtype)}
    if can_densify(pattern.shape) or (on_nvidia() and math.prod(pattern.shape) <= MAX_GPU_DENSE_ELEMENTS):
        dy, x = jobs["csr_linear"].args[:2]
        jobs["dense"] = Job(dense_passes, (dy, x, normal(pattern.shape, dtype)))
    if 0 < pattern.nnz * tokens <= MAX_PEER_ELEMENTS:
        # The peer at its best: feature-major, and in float32, the type that cuSPARSE takes and that sums well.
        x, dy = _activations(pattern, tokens, "float32", feature_major=True)
        arrays = normal((pattern.nnz,), "float32"), pattern.columns, pattern.by_row.offsets
        jobs["jax_sparse"] = Job(_jax_sparse_passes, (dy, x, *arrays))
    if detail:
        jobs["feature_major"] = layer_job(pattern, tokens, dtype, feature_major=True)
        for method in ("sparse", "dense") if can_densify(pattern.shape) else ("sparse",):
            jobs[f"{method}_method"] = layer_job(pattern, tokens, dtype, method=method)
    return jobs


def _activations(pattern: CSRPattern, tokens: int, dtype: DTypeLike, feature_major: bool) -> tuple[Array, Array]:
    dy, x = (
        normal((features, tokens) if feature_major else (tokens, features), dtype, seed)
        for seed, features in enumerate(pattern.shape, 1)
    )
    return x, dy


def both_passes(layer: Callable[..., Array], dy: Array, x: Array, weight: Array, *fixed: Any) -> Any:
    y, pull_back = jax.vjp(lambda x, weight: layer(x, weight, *fixed), x, weight)
    return y, pull_back(dy)


def dense_passes(dy: Array, x: Array, weight: Array) -> Any:
    return x @ weight.T, dy @ weight, dy.T @ x


def _jax_sparse_passes(dy: Array, x: Array, values: Array, columns: Array, offsets: Array) -> Any:
    def layer(x: Array, values: Array) -> Array:
        arrays, shape = (values, columns, offsets), (len(dy), len(x))
        return sparse.BCSR(arrays, shape=shape, indices_sorted=True, unique_indices=True) @ x

    return both_passes(layer, dy, x, values)
