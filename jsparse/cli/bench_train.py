"""`jsparse bench train`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal

from rich.console import Console
from rich.table import Table

from jsparse.bench.shapes import SHAPES
from jsparse.cli.flags import fields_for
from jsparse.config.pruning import Pruning
from jsparse.config.training import Execution, Mode
from jsparse.implementations import ImplementationOrAuto


@dataclasses.dataclass(frozen=True)
class Options:
    """Time the real train step on one device, scoring and selection included, and give its peak memory."""

    shape: Literal["tiny", "shakespeare", "bytes", "medium", "gpt2", "wide"] = "shakespeare"
    """The model and batch."""
    modes: tuple[Mode, ...] = ("dense_baseline", "sparse_full_dX", "sparse_sparse_dX")
    """The backward passes to time."""
    active_fraction: float = 0.1
    """Share of the blocks' weights that trains in a sparse step."""
    optimizer_state: Literal["full", "compact"] = "full"
    """Of the sparse steps. The embeddings train with either."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""
    steps_per_call: int | None = None
    """Steps for each call from the host. Default: as in training."""
    json: bool = False
    """Print one JSON object instead of the table."""
    precision: Literal["auto", "bf16", "fp8"] = "bf16"
    """Of the forward and dX products, in every run that is compared."""
    weight_density: float = 1.0
    """Under 1, also time the model with sparse MLPs, and the dense one with narrower MLPs of as many weights."""
    weight_block: int = 1
    """The side of their blocks; 1 is single weights."""
    weight_schedule: Literal["rigl", "set", "gradual", "fixed"] = "rigl"
    """As in jsparse train. A change of the pattern in 100 steps is timed with them."""


def run(options: Options) -> None:
    from jsparse.bench.train import bench_trainer, pruned_trainers

    if not options.modes:
        raise ValueError("--modes is empty; name at least one")
    execution, shape = fields_for(Execution, options, data_parallel=1), SHAPES[options.shape]
    pruning = fields_for(Pruning, options)
    state: dict[str, Any] = {"optimizer_state": options.optimizer_state, "train_embeddings": True}
    trainers = {str(m): bench_trainer(shape, m, options.active_fraction, execution, **state) for m in options.modes}
    trainers |= pruned_trainers(shape, pruning, execution) if pruning.prunes else {}
    report_times(trainers, "shape", options.shape, as_json=options.json)


def measure_times(trainers: Mapping[Any, Any], sources: Mapping[Any, Any] | None = None) -> dict[str, Any]:
    from jsparse.bench.train import time_steps
    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.training.memory import check_memory

    for trainer in trainers.values():
        check_memory(trainer)
    keep_compiled_steps()
    with Console(stderr=True).status("Compiling and measuring"):
        return time_steps(trainers, sources)


def report_times(trainers: Mapping[Any, Any], kind: str, name: str, *, as_json: bool) -> None:
    """Time each trainer's step, and print the table of the `kind` of workload that is called `name`."""
    timings = measure_times(trainers)
    device = next(iter(trainers.values())).device_kind
    if as_json:
        print(json.dumps({kind: name, "device": device, "results": {row: t._asdict() for row, t in timings.items()}}))
        return
    table = Table("Run", "Step (ms)", "Peak (GiB)", "Active weights", "Active layers", title=f"{name}, {device}")
    for row, t in timings.items():
        table.add_row(row, f"{t.step_ms:.2f}", f"{t.peak_gib:.2f}", f"{t.active_weights:.1%}", f"{t.active_layers:.0%}")
    Console().print(table)
