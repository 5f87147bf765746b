"""Measure the MLP's fused kernels on this GPU, and write their tiles and reach to `jsparse/kernels/tiles/gelu.json`.

python kernels/tune_gelu.py --card H100
"""

import dataclasses
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from jsparse.bench.kernel_time import Job, normal, time_jobs
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors
from jsparse.kernels import dispatch
from jsparse.kernels.mosaic import gelu as fused
from jsparse.ops.activations import gelu
from jsparse.ops.linear import linear

TOKENS, WIDTHS = 8192, (768, 1024, 2048, 4096)
CANDIDATES = {"forward": [(256, 4), (128, 6)], "backward": [(256, 3), (128, 5)]}  # Columns and stages.
MARGIN = 0.95  # In a long run the card lowers its clock, and the slower matmuls then cost more.


@dataclasses.dataclass(frozen=True)
class Options:
    """Tune the fused GELU kernels for this Hopper card."""

    card: str | None = None
    """The table's name for the device: any part of its kind, such as H100. If None: the whole kind."""
    table: Path = dispatch.TABLES / "gelu.json"
    """The file to update."""


def run(options: Options) -> None:
    if not dispatch.on_hopper():
        raise ValueError("there is no Hopper card (H100, H200) to tune the kernels for")
    card, cores = dispatch.card_name(options.card), jax.devices()[0].core_count
    best: dict[str, Any] = {}
    apart, together = np.zeros((2, len(WIDTHS)))
    print(f"Microseconds at {TOKENS} tokens and the widths {WIDTHS}")
    for name, plain in {"forward": _forward, "backward": _backward}.items():
        choices = [{"columns": columns, "stages": stages, "programs": cores} for columns, stages in CANDIDATES[name]]
        functions: list[Callable] = [plain, *(functools.partial(getattr(fused, name), **tiles) for tiles in choices)]
        operands = [_operands(name, width) for width in WIDTHS]
        times = np.reshape(time_jobs([Job(f, args) for f in functions for args in operands]), (len(functions), -1))
        for label, row in zip(["cuBLAS and XLA", *choices], times, strict=True):
            print(name, label, row.round(1))
        winner = np.log(times[1:]).sum(axis=1).argmin()
        best[name], apart, together = choices[winner], apart + times[0], together + times[1 + winner]
    wins = np.cumprod(together < MARGIN * apart).sum()
    dispatch.save_tiles(options.table, card, {"widest": [0, *WIDTHS][wins], **best})


def _operands(name: str, width: int) -> tuple[Array, ...]:
    left = normal((TOKENS, width), "bfloat16", 1)
    if name == "forward":
        return left, normal((4 * width, width), "bfloat16"), normal((4 * width,), "float32")
    return left, normal((width, 4 * width), "bfloat16"), normal((TOKENS, 4 * width), "bfloat16", 2)


def _forward(x: Array, weight: Array, bias: Array) -> tuple[Array, Array]:
    hidden = linear(x, weight, bias)
    return hidden, gelu(hidden)


def _backward(g: Array, weight: Array, hidden: Array) -> Array:
    return jax.vjp(gelu, hidden)[1](g @ weight)[0]


if __name__ == "__main__":
    with one_line_errors("tune_gelu.py"):
        run(parse(Options, sys.argv[1:], prog="tune_gelu.py"))
