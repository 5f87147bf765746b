"""Measure the CSR tiles and crossovers of this device, and write them to `jsparse/kernels/tiles/csr.json`.

python kernels/tune_csr.py --card H100
"""

import functools
import itertools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jsparse.bench.csr import layer_job
from jsparse.bench.kernel_time import Job, normal, time_jobs
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors
from jsparse.kernels import dispatch
from jsparse.sparse.pattern import CSRPattern

DTYPES = ("bfloat16", "float32")


@dataclass(frozen=True)
class Options:
    """Tune the CSR kernels for this device."""

    card: str | None = None
    """The table's name for the device: any part of its kind, such as H100. If None: the whole kind."""
    sides: tuple[int, ...] = (512, 3072, 8192)
    """Sides of the square matrices at which to find the crossover."""
    tokens: tuple[int, ...] = (16, 128, 1024)
    """Token counts at which to find the crossover."""
    densities: tuple[float, float] = (0.008, 0.04)
    """Both methods are timed at these two densities. The crossover is where the lines through them meet."""
    table: Path = dispatch.TABLES / "csr.json"
    """The file to update."""


def run(options: Options) -> None:
    card, implementation = dispatch.card_name(options.card), dispatch.resolve(None)
    if implementation == "triton":
        dispatch.save_tiles(options.table, card, _best_tiles())
    dispatch.save_tiles(options.table, card, {f"{implementation}_crossover": _crossovers(options)})


def _best_tiles() -> dict[str, Any]:
    """Return the tiles that are fastest over densities at which the sparse method is used."""
    from jsparse.kernels.triton.csr import Tile, walk

    side, tokens = 3072, 1024
    patterns = [_pattern(side, density) for density in (0.001, 0.005)]
    x, dy = (normal((side, tokens), "bfloat16", seed) for seed in (1, 2))
    candidates = [Tile(*sizes) for sizes in itertools.product((1024, 2048), (2048, 4096))]
    passes: dict[str, list[tuple[Any, ...]]] = {
        "forward": [(p, x, normal((p.nnz,), "float32"), None) for p in patterns],
        "backward": [(p, dy, normal((p.nnz,), "float32"), x) for p in patterns],
    }
    best = {}
    for name, operands in passes.items():
        transpose = name == "backward"
        jobs = [
            Job(functools.partial(walk, tile=tile, transpose=transpose), args)
            for tile in candidates
            for args in operands
        ]
        times = np.reshape(time_jobs(jobs), (len(candidates), len(patterns)))
        for tile, row in zip(candidates, times, strict=True):
            print(f"{name} {tile}: {row.round(1)} us")
        best[name] = candidates[np.log(times).sum(1).argmin()]._asdict()
    return best


def _crossovers(options: Options) -> dict[str, Any]:
    sides, tokens = sorted(options.sides), sorted(options.tokens)
    table: dict[str, Any] = {"sides": sides, "tokens": tokens} | {dtype: [] for dtype in DTYPES}
    for dtype, side in itertools.product(DTYPES, sides):
        cases = itertools.product(tokens, ("sparse", "dense"), options.densities)
        jobs = [layer_job(_pattern(side, density), count, dtype, method=method) for count, method, density in cases]
        times = np.reshape(time_jobs(jobs), (len(tokens), 2, 2))
        table[dtype].append([meeting_point(options.densities, *pair) for pair in times])
        print(f"{dtype} {side}: {table[dtype][-1]} from (sparse, dense) {times.round(1).tolist()} us")
    return table


def meeting_point(densities: tuple[float, float], sparse: np.ndarray, dense: np.ndarray) -> float:
    """Find where the lines through both methods' times [2] meet, within a factor of 5 of the measured range."""
    low, high = densities
    at_low, at_high = sparse - dense
    slope = max((at_high - at_low) / (high - low), 1e-9)  # Noise can hide that the sparse time rises faster.
    crossing = low - at_low / slope
    return float(f"{np.clip(crossing, low / 5, min(high * 5, 1)):.2g}")


@functools.cache
def _pattern(side: int, density: float) -> CSRPattern:
    return CSRPattern.random(jax.random.key(0), (side, side), density)


if __name__ == "__main__":
    with one_line_errors("tune_csr.py"):
        run(parse(Options, sys.argv[1:], prog="tune_csr.py"))
