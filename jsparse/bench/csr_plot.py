"""The plot of `jsparse bench csr`: time against density."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from jsparse.bench.csr import Result

_LINES = {  # Contender: label, colour, line and marker.
    "csr_linear": ("csr_linear", "C0", "-o"),
    "feature_major": ("csr_linear, feature-major", "C2", "-s"),
    "sparse_method": ('method="sparse"', "C0", ":"),
    "dense_method": ('method="dense"', "C0", "--"),
    "jax_sparse": ("jax.experimental.sparse", "C1", "-^"),
    "dense": ("dense layer", "black", "-"),
}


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
