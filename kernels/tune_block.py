"""Measure the block-sparse kernels in bfloat16, and write the best to `jsparse/kernels/tiles/block.json`.

python kernels/tune_block.py --card H100
"""

import dataclasses
import functools
import math
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax
import numpy as np

from jsparse.bench.candidates import fault_of, start_compiling
from jsparse.bench.kernel_time import Job, kernel_microseconds, normal, time_jobs
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors
from jsparse.kernels import dispatch
from jsparse.kernels.choice import BlockKernel
from jsparse.sparse.block_pattern import BlockPattern, checked_grid

Tiles = dict[str, Any]
KERNELS: tuple[BlockKernel, ...] = get_args(BlockKernel)
SEARCH_DENSITY, OTHER_DENSITIES = 0.25, (0.1, 0.5)
TOLERANCE = {"forward": 1e-2, "dx": 1e-2, "dw": 1e-3}  # y and dX are rounded to bfloat16.
# By back end and matmul: the names of the tiles, and their values for blocks of 128, of 64, and smaller ones.
CANDIDATES: dict[tuple[str, str], tuple[str, list[list[tuple[Any, ...]]]]] = {
    ("triton", "matmul"): (
        "tokens depth warps stages",
        [[(128, 64, 4, 5), (256, 64, 8, 7)], [(128, 64, 4, 5), (256, 64, 4, 3)], [(128, 64, 4, 5), (256, 64, 4, 7)]],
    ),
    ("triton", "sampled"): (
        "tokens programs warps stages",
        [[(64, 1, 8, 6), (64, 2, 4, 3)], [(64, 4, 4, 4), (128, 2, 4, 3)], [(64, 8, 2, 4), (128, 4, 4, 3)]],
    ),
    ("mosaic", "matmul"): (
        "tokens turned programs stages",
        [
            [(256, True, 1, 3), (256, False, 1, 3), (128, True, 1, 6), (128, False, 1, 6)],
            [(256, True, 1, 4), (256, False, 1, 4)],
            [(256, False, 1, 8)],
        ],
    ),
    ("mosaic", "sampled"): ("programs stages", [[(1, 6), (1, 4)], [(1, 12)], [(1, 12)]]),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """Tune the block-sparse matmuls for this device. Without an NVIDIA card, only XLA's crossover is measured."""

    card: str | None = None
    """The table's name for the device: any part of its kind, such as H100. If None: the whole kind."""
    block_size: tuple[int, ...] = (128, 64, 32)
    """The sizes to tune, in this order. Each is saved when it ends."""
    features: int = 4096
    """Rows and columns of the matrix."""
    tokens: int = 8192
    """Inputs in the batch: a multiple of 64."""
    seconds: float = 75
    """Start no further block size after this long."""
    table: Path = dispatch.TABLES / "block.json"
    """The file to update."""

    def __post_init__(self) -> None:
        if self.tokens < 64 or self.tokens % 64:
            raise ValueError(f"--tokens is {self.tokens}; give a multiple of 64")
        for size in self.block_size:
            checked_grid((self.features, self.features), size)


class Trial(NamedTuple):
    kernel: BlockKernel
    density: float
    backend: str
    tiles: Tiles


def run(options: Options) -> None:
    card, start = dispatch.card_name(options.card), time.monotonic()
    crossovers = dict(dispatch.tiles("block")["xla_crossover"])
    for size in options.block_size:
        if time.monotonic() - start > options.seconds:
            print(f"Out of time: blocks of {size} are left as they were. Raise --seconds.")
            continue
        crossovers[str(size)] = _crossover(options, size, crossovers[str(size)])
        dispatch.save_tiles(options.table, card, {"xla_crossover": crossovers})
        backends = dispatch.kernel_backends()
        if backends:
            dispatch.save_tiles(options.table, card, _best(options, size, backends))


def _crossover(options: Options, size: int, density: float) -> float:
    """Gathering takes a time in proportion to the blocks, and filling in hardly depends on them."""
    trials = [Trial(kernel, density, "xla", {"fill_in": fill_in}) for fill_in in (False, True) for kernel in KERNELS]
    gathered, filled = np.reshape(time_jobs([_job(options, size, trial) for trial in trials]), (2, -1)).sum(1)
    density = _pattern(options.features, size, density).density
    print(f"Blocks of {size} at density {density:.3g}: XLA gathers in {gathered:.0f} us, fills in in {filled:.0f} us")
    return min(float(f"{density * filled / gathered:.2g}"), 1.0)


def _best(options: Options, size: int, backends: Sequence[str]) -> dict[str, Any]:
    """Return the table's entries: each back end's best tiles at one density, and the winner at every density."""
    trials = [
        Trial(kernel, SEARCH_DENSITY, backend, tiles)
        for backend in ("xla", *backends)
        for kernel in KERNELS
        for tiles in candidates(backend, kernel, size)
    ]
    ranked = _ranked(options, size, trials)
    best = {(trial.kernel, trial.backend): trial for trial in reversed(ranked)}.values()
    ranked += _ranked(options, size, [trial._replace(density=d) for d in OTHER_DENSITIES for trial in best])
    entries = {f"{t.backend}_{t.kernel}_{size}": t.tiles for t in best if t.backend != "xla"}
    for trial in ranked:
        entries.setdefault(f"winner_{trial.kernel}_{size}", {}).setdefault(str(trial.density), trial.backend)
    return dict(sorted(entries.items()))


def candidates(backend: str, kernel: BlockKernel, size: int) -> list[Tiles]:
    """List the tiles to try. They suit the shared memory of an H100, and `CANDIDATES` has `programs` for each core."""
    if backend == "xla":
        return [{"fill_in": True}]
    names, by_size = CANDIDATES[backend, "sampled" if kernel == "dw" else "matmul"]
    choices = [dict(zip(names.split(), values, strict=True)) for values in by_size[{128: 0, 64: 1}.get(size, 2)]]
    cores = getattr(jax.devices()[0], "core_count", 1)
    return [tiles | {"programs": tiles["programs"] * cores} if "programs" in tiles else tiles for tiles in choices]


def _ranked(options: Options, size: int, trials: list[Trial]) -> list[Trial]:
    """Return the trials that agree with XLA's trial of the same matmul, the fastest first."""
    jobs = [_job(options, size, trial) for trial in trials]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        programs = [start_compiling(threads, job) for job in jobs]
    references = {t[:2]: program.result() for t, program in zip(trials, programs, strict=True) if t.backend == "xla"}
    timed = []
    for trial, job, program in zip(trials, jobs, programs, strict=True):
        print(f"  {trial.kernel} {size} at {trial.density}, {trial.backend} {trial.tiles}: ", end="", flush=True)
        pattern, *arrays = job.args
        # Two patterns in turn, so that memory that a kernel leaves unwritten does not hold the right numbers.
        cases = {"full and empty rows": (pattern.with_positions(np.arange(pattern.n_blocks)), *arrays)}
        fault = fault_of(program, references[trial[:2]], cases | {"random rows": job.args}, TOLERANCE[trial.kernel])
        us = math.inf if fault else kernel_microseconds(program.result(), *job.args)
        print(fault or f"{us:.1f} us, {2e-6 * pattern.nnz * options.tokens / us:.0f} TFLOP/s", flush=True)
        if not fault:
            timed.append((us, trial))
    return [trial for _, trial in sorted(timed, key=lambda pair: pair[0])]


def _job(options: Options, size: int, trial: Trial) -> Job:
    kernels = dispatch.kernel_module(trial.backend, "block")
    pattern = _pattern(options.features, size, trial.density)
    x, dy = (_normal((options.tokens, options.features), seed) for seed in (1, 2))
    if trial.kernel == "dw":
        return Job(functools.partial(kernels.sampled_with_tiles, **trial.tiles), (pattern, dy, x))
    matmul = functools.partial(kernels.matmul_with_tiles, transpose=trial.kernel == "dx", **trial.tiles)
    return Job(matmul, (pattern, _normal((pattern.n_blocks, size, size), 0), x))


@functools.cache
def _pattern(features: int, size: int, density: float) -> BlockPattern:
    return BlockPattern.random(jax.random.key(0), (features, features), size, density)


@functools.cache
def _normal(shape: tuple[int, ...], seed: int) -> jax.Array:
    return normal(shape, "bfloat16", seed)


if __name__ == "__main__":
    with one_line_errors("tune_block.py"):
        run(parse(Options, sys.argv[1:], prog="tune_block.py"))
