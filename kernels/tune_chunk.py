"""Measure the chunk kernels on this GPU in bfloat16, and write the best to `jsparse/kernels/tiles/chunk.json`.

python kernels/tune_chunk.py --card H100
"""

import dataclasses
import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.bench.candidates import fault_of, start_compiling
from jsparse.bench.kernel_time import Job, kernel_microseconds, normal, time_jobs
from jsparse.chunks.layout import ChunkedLayer, ChunkLayout, Selection
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors
from jsparse.kernels import dispatch
from jsparse.kernels.choice import ChunkKernel, Problem
from jsparse.kernels.chunk_operands import ActiveChunks
from jsparse.kernels.mosaic import chunk as mosaic_chunk

Layer = tuple[int, int, int]
CHUNK_SIZE, FRACTION = 64, 0.1
# Tokens, outputs and inputs, in two batches: layers of the `wide`, `gpt2` and `shakespeare` shapes.
LAYERS: list[list[Layer]] = [
    [(8192, 8192, 2048), (8192, 2048, 8192), (16384, 3072, 768), (2048, 2048, 512)],
    [(16384, 768, 3072), (8192, 2048, 2048), (2048, 512, 2048)],
]
# Rows, columns, tokens, warps and stages; for dW also the programs on each multiprocessor.
TRITON_DW = [
    (64, 128, 64, 4, 4, 2),
    (64, 128, 64, 4, 3, 3),
    (128, 128, 64, 4, 3, 2),
    (128, 128, 64, 8, 6, 1),
    (128, 256, 64, 8, 4, 1),
]
TRITON_DX = [(64, 128, 128, 4, 2), (64, 128, 128, 4, 3), (64, 256, 128, 8, 3)]
TRITON_NAMES = ("rows", "columns", "tokens", "warps", "stages")
MOSAIC: dict[ChunkKernel, list[dict[str, int]]] = {
    "dw": [
        {"rows": 128, "columns": 256, "stages": 4},
        {"rows": 128, "columns": 128, "stages": 6},
        {"rows": 192, "columns": 128, "stages": 5},
    ],
    "dx": [{"tokens": 128, "columns": 256, "stages": 3}, {"tokens": 128, "columns": 128, "stages": 5}],
}
TOLERANCE = {"dw": 1e-3, "dx": 1e-2}  # Of the largest element. dX is rounded to bfloat16.


@dataclasses.dataclass(frozen=True)
class Options:
    """Tune the dW and sparse dX kernels for this GPU. The candidates suit the shared memory of an H100."""

    card: str | None = None
    """The table's name for the device: any part of its kind, such as H100. If None: the whole kind."""
    retune_triton: bool = False
    """Search Triton's tiles even if the table has some for this card."""
    seconds: float = 55
    """Start no further batch of Mosaic measurements after this long. Each batch is saved when it ends."""
    table: Path = dispatch.TABLES / "chunk.json"
    """The file to update."""


def run(options: Options) -> None:
    if not dispatch.on_nvidia():
        raise ValueError("there is no NVIDIA card to tune the kernels for")
    card, cores, start = dispatch.card_name(options.card), _cores(), time.monotonic()
    known = json.loads(options.table.read_text()).get(card, {})
    if dispatch.has_triton() and (options.retune_triton or "dw" not in known or not dispatch.on_hopper()):
        dispatch.save_tiles(options.table, card, _best_triton_tiles(cores))
    if not dispatch.on_hopper():
        return
    for layers in LAYERS:
        for kernel, candidates in MOSAIC.items():
            if time.monotonic() - start > options.seconds:
                print(f"Out of time: {kernel} at {layers} is left as it was. Raise --seconds.")
                continue
            key, choices = f"{kernel}_by_shape", [tiles | {"programs": cores} for tiles in candidates]
            known[key] = known.get(key, {}) | _compare(kernel, layers, choices)
            dispatch.save_tiles(options.table, card, {key: known[key]})


def _cores() -> int:
    return jax.devices()[0].core_count


def _best_triton_tiles(cores: int) -> dict[str, Any]:
    from jsparse.kernels.triton.chunk import dw_with_tiles, dx_with_tiles

    dw = [dict(zip(TRITON_NAMES, sizes, strict=True), programs=each * cores) for *sizes, each in TRITON_DW]
    dx = [dict(zip(TRITON_NAMES, sizes, strict=True)) for sizes in TRITON_DX]
    searches: list[tuple[ChunkKernel, Any, list[dict[str, int]]]] = [
        ("dw", dw_with_tiles, dw),
        ("dx", dx_with_tiles, dx),
    ]
    best: dict[str, Any] = {}
    print(f"Triton, microseconds at (tokens, out, in) = {LAYERS[0]}")
    for kernel, function, choices in searches:
        jobs = [_job(kernel, function, layer, tiles) for tiles in choices for layer in LAYERS[0]]
        rows = np.reshape(time_jobs(jobs), (len(choices), -1))
        for tiles, row in zip(choices, rows, strict=True):
            print(kernel, tiles, row.round(1))
        best[kernel] = choices[np.log(rows).sum(axis=1).argmin()]
    return best


def _compare(kernel: ChunkKernel, layers: Sequence[Layer], choices: list[dict[str, int]]) -> dict[str, Any]:
    """Return the table's entries for `layers`.

    Everything is compiled side by side, then checked and timed one at a time.
    """
    name = {"dw": "accumulate_dw", "dx": "sparse_dx"}[kernel]
    mosaic = mosaic_chunk.dw_with_tiles if kernel == "dw" else mosaic_chunk.dx_with_tiles
    rival = dispatch.resolve(None, "bfloat16")
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        programs = {}
        for layer in layers:
            jobs = [_job(kernel, getattr(dispatch.backend("chunk", b), name), layer, {}) for b in ("xla", rival)]
            jobs += [_dense_job(kernel, layer), *(_job(kernel, mosaic, layer, tiles) for tiles in choices)]
            programs[layer] = [(start_compiling(threads, job), job.args) for job in jobs]

    entries = {}
    for layer, ((xla, args), other, dense, *candidates) in programs.items():
        dense_us, rival_us = (kernel_microseconds(program.result(), *args) for program, args in (dense, other))
        print(f"{kernel} {layer}: dense {dense_us:.1f} us, {rival} {rival_us:.1f} us, {dense_us / rival_us:.2f}x")
        times, cases = [], {f"{count=}": (*args[:-1], _chunks(layer, count)) for count in (0, 1, None)}
        for tiles, (program, _) in zip(choices, candidates, strict=True):
            print(f"  mosaic {tiles}: ", end="", flush=True)
            fault = fault_of(program, xla.result(), cases, TOLERANCE[kernel])
            us = math.inf if fault else kernel_microseconds(program.result(), *args)
            times.append(us)
            print(fault or f"{us:.1f} us, {dense_us / us:.2f}x dense, {rival_us / us:.2f}x {rival}", flush=True)
        entry: dict[str, Any] = {"winner": "mosaic" if min(times) < rival_us else rival}
        if min(times) < math.inf:
            entry["mosaic"] = choices[np.argmin(times)]
        entries[Problem(*layer, CHUNK_SIZE, np.dtype("bfloat16")).name] = entry
    return entries


def _job(kernel: ChunkKernel, function: Callable[..., Array], layer: Layer, tiles: dict[str, int]) -> Job:
    g, x, weight, pool = _operands(*layer)
    if kernel == "dw":
        return Job(functools.partial(function, bias=True, **tiles), (pool, g, x, _chunks(layer)))
    return Job(functools.partial(function, chunk_size=CHUNK_SIZE, **tiles), (g, weight, _chunks(layer)))


def _dense_job(kernel: ChunkKernel, layer: Layer) -> Job:
    g, x, weight, _ = _operands(*layer)
    return Job(lambda g, x: g.T @ x, (g, x)) if kernel == "dw" else Job(jnp.matmul, (g, weight))


@functools.cache
def _operands(tokens: int, n_out: int, n_in: int) -> tuple[Array, ...]:
    shapes = [(tokens, n_out), (tokens, n_in), (n_out, n_in)]
    pool = normal((_usual_count(n_out) * (n_in + 1), CHUNK_SIZE), "float32")
    return *(normal(shape, "bfloat16", seed) for seed, shape in enumerate(shapes)), pool


@functools.cache
def _chunks(layer: Layer, count: int | None = None) -> ActiveChunks:
    layout = ChunkLayout((ChunkedLayer("weight", "bias", *layer[1:]),), CHUNK_SIZE)
    count = _usual_count(layer[1]) if count is None else count
    active = np.random.default_rng(0).permutation(layout.n_chunks) < count
    return jax.jit(Selection.from_mask, static_argnums=0)(layout, active).of_layers(0)


def _usual_count(n_out: int) -> int:
    return max(1, round(FRACTION * n_out / CHUNK_SIZE))


if __name__ == "__main__":
    with one_line_errors("tune_chunk.py"):
        run(parse(Options, sys.argv[1:], prog="tune_chunk.py"))
