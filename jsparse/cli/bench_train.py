"""`jsparse bench train`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal

from rich.console import Console
from rich.table import Table

from jsparse.bench.shapes import SHAPES
from jsparse.config.settings import flatten
from jsparse.config.training import MODES, PLAIN_ADAM, Mode
from jsparse.implementations import ImplementationOrAuto

if TYPE_CHECKING:
    from jsparse.training.trainer import Trainer

# Every step is at the active fraction. Random ranks spread the chunks over all layers, which is the slow case, and the
# scores are still computed and sorted.
_STEADY = {"warmup_steps": 0, "anneal_steps": 0, "policy": "random", "budget": "weights", "train_embeddings": True}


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
    """How the sparse steps hold their optimizer state. The embeddings train with either."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""
    steps_per_call: int | None = None
    """Steps for each call from the host. Default: as in training."""
    json: bool = False
    """Print one JSON object instead of the table."""
    precision: Literal["auto", "bf16", "fp8"] = "bf16"
    """The precision of the forward and dX matmuls, in every run that is compared."""
    weight_density: float = 1.0
    """Under 1, also time the model with sparse MLPs, and the dense one with narrower MLPs of as many weights."""
    weight_block: int = 1
    """The side of their blocks; 1 is single weights."""
    weight_schedule: Literal["rigl", "set", "gradual", "fixed"] = "rigl"
    """How the pattern changes, as in jsparse train. One change in 100 steps is timed with them."""


def run(options: Options) -> None:
    from jsparse.bench.train import bench_trainer
    from jsparse.cli.gpu_memory import take_free_memory

    take_free_memory()
    if not options.modes:
        raise ValueError("--modes is empty; name at least one")
    shape, given = SHAPES[options.shape], flatten(options)
    dense = flatten(PLAIN_ADAM) | {"bias_correction": True, "data_parallel": 1}
    dense |= {name: given[name] for name in ("device", "implementation", "steps_per_call", "precision")}
    chunks = _STEADY | {name: given[name] for name in ("active_fraction", "optimizer_state")}
    runs = {str(mode): dense | chunks | MODES[mode] for mode in options.modes}
    pruning = {name: given[name] for name in ("weight_density", "weight_block", "weight_schedule")}
    if any(value != getattr(Options, name) for name, value in pruning.items()):
        runs["sparse_weights"] = dense | pruning
        width = max(round(options.weight_density * shape.model.mlp_width), 1)
        runs["dense_narrow_mlp"] = dense | {"intermediate_size": width}
    trainers = {name: bench_trainer(shape, settings) for name, settings in runs.items()}
    report_times(trainers, "shape", options.shape, as_json=options.json)


def report_times(
    trainers: Mapping[str, "Trainer"], kind: str, name: str, *, as_json: bool, target_share: float = 1.0
) -> None:
    """Time each trainer's step, and print the table of the `kind` of workload that is called `name`."""
    from jsparse.bench.train import time_steps
    from jsparse.cli.compile_cache import keep_compiled_steps
    from jsparse.training.memory import check_memory

    for trainer in trainers.values():
        check_memory(trainer)
    keep_compiled_steps()
    with Console(stderr=True).status("Compiling and measuring"):
        timings = time_steps(trainers, target_share)
    device = next(iter(trainers.values())).device_kind
    if as_json:
        print(json.dumps({kind: name, "device": device, "results": {row: t._asdict() for row, t in timings.items()}}))
        return
    table = Table("Run", "Step (ms)", "Peak (GiB)", "Active weights", "Active layers", title=f"{name}, {device}")
    for row, t in timings.items():
        table.add_row(row, f"{t.step_ms:.2f}", f"{t.peak_gib:.2f}", f"{t.active_weights:.1%}", f"{t.active_layers:.0%}")
    Console().print(table)
