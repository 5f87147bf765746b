"""`jsparse bench train`."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

from rich.console import Console
from rich.table import Table

from jsparse.bench.shapes import SHAPES
from jsparse.cli.flags import fields_for
from jsparse.training.config import Execution, Mode


@dataclasses.dataclass(frozen=True)
class Options:
    """Time the real train step on one device, scoring and selection included, and give its peak memory."""

    shape: Literal["tiny", "shakespeare", "gpt2", "wide"] = "shakespeare"
    """The model and batch."""
    modes: tuple[Mode, ...] = ("dense_baseline", "sparse_full_dX", "sparse_sparse_dX")
    """The backward passes to time."""
    active_fraction: float = 0.1
    """Share of the blocks' weights that trains in a sparse step."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    implementation: Literal["auto", "xla", "triton"] = "auto"
    """Back end of the sparse kernels."""
    steps_per_call: int | None = None
    """Steps for each call from the host. Default: as in training."""
    json: bool = False
    """Print one JSON object instead of the table."""


def run(options: Options) -> None:
    from jsparse.bench.train import bench_trainer, time_step
    from jsparse.training.compile_cache import keep_compiled_steps

    if not options.modes:
        raise ValueError("--modes is empty; name at least one")
    execution, shape = fields_for(Execution, options, data_parallel=1), SHAPES[options.shape]
    keep_compiled_steps()
    trainers = {mode: bench_trainer(shape, mode, options.active_fraction, execution) for mode in options.modes}
    with Console(stderr=True).status("Compiling and measuring"):
        with ThreadPoolExecutor() as threads:
            list(threads.map(lambda trainer: trainer.compiled(0), trainers.values()))
        timings = {mode: time_step(trainer) for mode, trainer in trainers.items()}

    device = trainers[options.modes[0]].device_kind
    if options.json:
        results = {mode: timing._asdict() for mode, timing in timings.items()}
        print(json.dumps({"shape": options.shape, "device": device, "results": results}))
        return
    table = Table(
        "Run", "Step (ms)", "Peak (GiB)", "Active weights", "Active layers", title=f"{options.shape}, {device}"
    )
    for mode, t in timings.items():
        table.add_row(
            mode, f"{t.step_ms:.2f}", f"{t.peak_gib:.2f}", f"{t.active_weights:.1%}", f"{t.active_layers:.0%}"
        )
    Console().print(table)
