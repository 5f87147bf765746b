"""`jsparse bench csr`."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from rich.console import Console
from rich.markup import escape
from rich.table import Table

if TYPE_CHECKING:
    from jsparse.bench.csr import Result

DENSITIES = (0.001, 0.005, 0.02, 0.1)
BLOCK_DENSITIES = (0.1, 0.25, 0.5)


@dataclass(frozen=True)
class Options:
    """Time csr_linear, forward plus backward, beside a dense layer and jax.experimental.sparse; or block_linear.

    Times are microseconds: of the kernels on a GPU, and by the clock elsewhere.
    """

    density: tuple[float, ...] = ()
    """Shares of non-zeros, each timed on a random pattern. With neither this nor --matrix: 0.001 0.005 0.02 0.1."""
    matrix: tuple[Path, ...] = ()
    """Matrix Market, .smtx or .npz files whose patterns to time."""
    block_size: tuple[int, ...] = ()
    """Time block_linear instead, with blocks of each of these sizes. The densities are then by default 0.1 0.25 0.5."""
    in_features: int = 3072
    """Columns of the random patterns."""
    out_features: int = 3072
    """Rows of the random patterns."""
    tokens: int = 1024
    """Inputs in the batch."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """Type of the activations, and of the dense layer's weight."""
    detail: bool = False
    """Also time the feature-major layout, and each of the two methods. For blocks: each back end."""
    json: bool = False
    """Print one JSON object instead of the table."""
    plot: Path | None = None
    """Draw time against density for the random patterns into this .png or .svg file."""

    def __post_init__(self) -> None:
        if self.tokens < 1:
            raise ValueError(f"--tokens is {self.tokens}; give at least 1")
        if self.block_size and (self.matrix or self.plot):
            raise ValueError("--block_size times random patterns into a table; leave out --matrix and --plot")
        if self.plot and (self.plot.suffix.lower() not in (".png", ".svg") or not self.plot.parent.is_dir()):
            raise ValueError(f"--plot is {self.plot}; give a .png or .svg file in a folder that exists")
        if self.plot and not any(self.densities):
            raise ValueError("--plot draws the random patterns; give --density, with a value above 0")

    @property
    def densities(self) -> tuple[float, ...]:
        if self.density or self.matrix:
            return self.density
        return BLOCK_DENSITIES if self.block_size else DENSITIES


def run(options: Options) -> None:
    from jsparse.kernels.dispatch import resolve, target

    with Console(stderr=True).status("Measuring"):
        results = _measure(options)
    back_end = "auto" if options.block_size else resolve(None)
    setting = {"device": target()[1], "implementation": back_end, "tokens": options.tokens, "dtype": options.dtype}
    title = "{device}, {implementation} back end, {tokens} tokens, {dtype}".format(**setting)
    if options.json:
        print(json.dumps(setting | {"results": list(map(asdict, results))}))
    else:
        print(f"{title}. Forward plus backward, in microseconds.")
        Console(width=160).print(_table(results))
    if options.plot:
        from jsparse.bench.csr import plot

        plot(results[: len(options.densities)], title, options.plot)


def _measure(options: Options) -> list["Result"]:
    import jax

    from jsparse.bench import csr
    from jsparse.sparse.block_pattern import BlockPattern
    from jsparse.sparse.files import load_csr
    from jsparse.sparse.pattern import CSRPattern

    key, shape = jax.random.key(0), (options.out_features, options.in_features)
    if options.block_size:
        patterns = [BlockPattern.random(key, shape, size, d) for size in options.block_size for d in options.densities]
        return csr.measure_blocks(patterns, options.tokens, options.dtype, detail=options.detail)
    matrices = [("random", CSRPattern.random(key, shape, density)) for density in options.densities]
    matrices += [(path.name, load_csr(path)[0]) for path in options.matrix]
    return csr.measure_csr(matrices, options.tokens, options.dtype, detail=options.detail)


def _table(results: Sequence["Result"]) -> Table:
    contenders = list(dict.fromkeys(name for result in results for name in result.microseconds))
    table = Table("Matrix", "Shape", "Density", "Method", *contenders, "vs dense")
    for result in results:
        times = result.microseconds
        table.add_row(
            escape(result.name),
            "{} x {}".format(*result.shape),
            f"{result.density:.3g}",
            result.method,
            *(f"{times[name]:,.1f}" if name in times else "-" for name in contenders),
            f"{times['dense'] / times[contenders[0]]:.2f}x" if "dense" in times and times[contenders[0]] else "-",
        )
    return table
