"""Measure the chunk kernels' bfloat16 tiles on this GPU, and write the best to `jsparse/kernels/tiles/chunk.json`.

python kernels/tune_chunk.py --card H100
"""

import dataclasses
import functools
import sys
from pathlib import Path

import jax
import numpy as np

from jsparse.bench.kernel_time import Job, normal, time_jobs
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors
from jsparse.kernels import dispatch
from jsparse.kernels.triton.chunk_dw import dw_with_tiles
from jsparse.kernels.triton.chunk_dx import dx_with_tiles
from jsparse.layouts.chunks import ChunkedLayer, ChunkLayout, Selection

CHUNK_SIZE, FRACTION = 64, 0.1
# Tokens, outputs and inputs: the two MLP layers of the `wide`, `gpt2` and `shakespeare` shapes.
LAYERS = [(8192, 8192, 2048), (8192, 2048, 8192), (16384, 3072, 768), (16384, 768, 3072), (2048, 2048, 512)]
# Rows, columns, tokens, warps and stages; for dW also the programs on each multiprocessor.
DW = [
    (64, 128, 64, 4, 4, 2),
    (64, 128, 64, 4, 3, 3),
    (128, 128, 64, 4, 3, 2),
    (128, 128, 64, 8, 6, 1),
    (128, 256, 64, 8, 4, 1),
]
DX = [(64, 128, 128, 4, 2), (64, 128, 128, 4, 3), (64, 256, 128, 8, 3)]
NAMES = ("rows", "columns", "tokens", "warps", "stages")


@dataclasses.dataclass(frozen=True)
class Options:
    """Tune the dW and sparse dX kernels for this GPU. The candidates suit the shared memory of an H100."""

    card: str | None = None
    """The table's name for the device: any part of its kind, such as H100. If None: the whole kind."""
    table: Path = dispatch.TABLES / "chunk.json"
    """The file to update."""


def run(options: Options) -> None:
    if not dispatch.on_nvidia():
        raise ValueError("there is no NVIDIA card to tune the Triton kernels for")
    card, cores = dispatch.card_name(options.card), jax.devices()[0].core_count
    candidates = {
        "dw": [dict(zip(NAMES, sizes, strict=True), programs=each * cores) for *sizes, each in DW],
        "dx": [dict(zip(NAMES, sizes, strict=True)) for sizes in DX],
    }
    jobs = [_job(kernel, tiles, *layer) for kernel in candidates for tiles in candidates[kernel] for layer in LAYERS]
    times = iter(np.reshape(time_jobs(jobs), (-1, len(LAYERS))))
    print(f"Microseconds at (tokens, out, in) = {LAYERS}")
    for kernel, choices in candidates.items():
        rows = [next(times) for _ in choices]
        for tiles, row in zip(choices, rows, strict=True):
            print(kernel, tiles, row.round(1))
        dispatch.save_tiles(options.table, card, {kernel: choices[np.log(rows).sum(axis=1).argmin()]})


def _job(kernel: str, tiles: dict[str, int], tokens: int, n_out: int, n_in: int) -> Job:
    g, x, weight, pool, chunks = _operands(tokens, n_out, n_in)
    if kernel == "dw":
        return Job(functools.partial(dw_with_tiles, bias=True, **tiles), (pool, g, x, chunks))
    return Job(functools.partial(dx_with_tiles, chunk_size=CHUNK_SIZE, **tiles), (g, weight, chunks))


@functools.cache
def _operands(tokens: int, n_out: int, n_in: int) -> tuple:
    layout = ChunkLayout((ChunkedLayer("weight", "bias", n_out, n_in),), CHUNK_SIZE)
    active = np.random.default_rng(0).permutation(layout.n_chunks) < round(FRACTION * layout.n_chunks)
    selection = jax.jit(Selection.from_mask, static_argnums=(0, 2))(layout, active, int(layout.lines[active].sum()))
    arrays = (normal(shape, "bfloat16") for shape in [(tokens, n_out), (tokens, n_in), (n_out, n_in)])
    return *arrays, normal(selection.pool_shape, "float32"), selection.of_layers(0)


if __name__ == "__main__":
    with one_line_errors("tune_chunk.py"):
        run(parse(Options, sys.argv[1:], prog="tune_chunk.py"))
