"""Forward plus backward time of the sparse layers, beside a dense layer and `jax.experimental.sparse`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import jax
from jax import Array
from jax.experimental import sparse
from jax.typing import DTypeLike
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from jsparse.bench.kernel_time import Job, normal, time_jobs
from jsparse.kernels.choice import BlockKernel, block_backend_name, choose_method
from jsparse.kernels.csr_operands import can_densify
from jsparse.kernels.dispatch import kernel_backends, on_nvidia
from jsparse.sparse.block_matmul import block_linear
from jsparse.sparse.block_pattern import BlockPattern
from jsparse.sparse.matmul import csr_linear
from jsparse.sparse.pattern import CSRPattern

# `jax.experimental.sparse` can make float32 temporaries of non-zeros times tokens. Beyond this many it is left out.
MAX_PEER_ELEMENTS = 2**28
# The dense peer is timed on larger matrices than the dense method accepts, if it has a GPU to do it.
MAX_GPU_DENSE_ELEMENTS = 2**30

_LINES = {  # Contender: label, colour, line and marker.
    "csr_linear": ("csr_linear", "C0", "-o"),
    "feature_major": ("csr_linear, feature-major", "C2", "-s"),
    "sparse_method": ('method="sparse"', "C0", ":"),
    "dense_method": ('method="dense"', "C0", "--"),
    "jax_sparse": ("jax.experimental.sparse", "C1", "-^"),
    "dense": ("dense layer", "black", "-"),
}


@dataclasses.dataclass(frozen=True)
class Result:
    """One matrix. `microseconds` holds each contender that could run; `csr_linear` is the layer as users call it."""

    name: str
    shape: tuple[int, int]
    nnz: int
    density: float
    method: str
    microseconds: dict[str, float]


@dataclasses.dataclass(frozen=True)
class BlockResult(Result):
    """`method` names the back ends of y, dX and dW. With the `positions`, a peer can time the same pattern."""

    block_size: int
    positions: list[int]


def measure_csr(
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


def measure_blocks(
    patterns: Sequence[BlockPattern], tokens: int, dtype: DTypeLike, *, detail: bool = False
) -> list[Result]:
    """Time patterns of one shape with random float32 values. `detail` adds each back end that the device has."""
    shape = patterns[0].shape
    dy, x = (normal((tokens, features), dtype, seed) for seed, features in enumerate(shape, 1))
    contenders: dict[str, Any] = {"block_linear": None}
    if detail:
        contenders |= {name: name for name in ("xla", *kernel_backends())}
    jobs = [Job(_dense_passes, (dy, x, normal(shape, dtype)))]
    for pattern in patterns:
        args = dy, x, normal((pattern.n_blocks, pattern.block_size, pattern.block_size), "float32"), pattern
        layers = (functools.partial(block_linear, implementation=name) for name in contenders.values())
        jobs += [Job(functools.partial(_both_passes, layer), args) for layer in layers]
    times = iter(time_jobs(jobs))
    dense = next(times)
    return [
        BlockResult(
            f"blocks of {pattern.block_size}",
            shape,
            pattern.nnz,
            pattern.density,
            " ".join(block_backend_name(kernel, pattern, x, None) for kernel in get_args(BlockKernel)),
            {name: next(times) for name in contenders} | {"dense": dense},
            pattern.block_size,
            pattern.positions().tolist(),
        )
        for pattern in patterns
    ]


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """Draw `results` for patterns of one shape, and shade the densities at which the dense layer is faster."""
    results = sorted((result for result in results if result.nnz), key=lambda result: result.density)
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, (label, colour, style) in _LINES.items():
        if points := [(r.density, r.microseconds[name]) for r in results if name in r.microseconds]:
            axes.loglog(*zip(*points, strict=True), style, color=colour, label=label, markersize=4)
    name = "sparse_method" if "sparse_method" in results[0].microseconds else "csr_linear"
    if all("dense" in result.microseconds for result in results):
        ours, dense = ([result.microseconds[key] for result in results] for key in (name, "dense"))
        loses, label = [a > b for a, b in zip(ours, dense, strict=True)], f"dense beats {_LINES[name][0]}"
        densities = [result.density for result in results]
        axes.fill_between(densities, ours, dense, loses, interpolate=True, color="C3", alpha=0.2, label=label)
    axes.set(xlabel="density", ylabel="forward + backward, µs")
    axes.set_title("{} x {}, {}".format(*results[0].shape, title), fontsize="medium")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter("{x:,.10g}")
        axis.set_minor_formatter(NullFormatter())
    axes.grid(which="both", alpha=0.2)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=130)


def layer_job(pattern: CSRPattern, tokens: int, dtype: DTypeLike, **options: Any) -> Job:
    """Return the job that computes y, dX and dValues through `csr_linear`, called with `options`."""
    x, dy = _activations(pattern, tokens, dtype, options.get("feature_major", False))
    values = normal((pattern.nnz,), "float32")
    return Job(functools.partial(_both_passes, functools.partial(csr_linear, **options)), (dy, x, values, pattern))


def _contenders(pattern: CSRPattern, tokens: int, dtype: DTypeLike, detail: bool) -> dict[str, Job]:
    jobs = {"csr_linear": layer_job(pattern, tokens, dtype)}
    if can_densify(pattern.shape) or (on_nvidia() and math.prod(pattern.shape) <= MAX_GPU_DENSE_ELEMENTS):
        dy, x = jobs["csr_linear"].args[:2]
        jobs["dense"] = Job(_dense_passes, (dy, x, normal(pattern.shape, dtype)))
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


def _both_passes(layer: Callable[..., Array], dy: Array, x: Array, weight: Array, *fixed: Any) -> Any:
    y, pull_back = jax.vjp(lambda x, weight: layer(x, weight, *fixed), x, weight)
    return y, pull_back(dy)


def _dense_passes(dy: Array, x: Array, weight: Array) -> Any:
    return x @ weight.T, dy @ weight, dy.T @ x


def _jax_sparse_passes(dy: Array, x: Array, values: Array, columns: Array, offsets: Array) -> Any:
    def layer(x: Array, values: Array) -> Array:
        arrays, shape = (values, columns, offsets), (len(dy), len(x))
        return sparse.BCSR(arrays, shape=shape, indices_sorted=True, unique_indices=True) @ x

    return _both_passes(layer, dy, x, values)
