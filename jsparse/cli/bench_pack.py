"""`jsparse bench pack`."""

import dataclasses
import json
from typing import Literal

from rich.console import Console
from rich.table import Table

from jsparse.bench.pack import random_records
from jsparse.bench.shapes import LLAMAS
from jsparse.checks import check_range
from jsparse.cli.flags import fields_for
from jsparse.config.training import Execution
from jsparse.data.batches import ShuffledEpochs


@dataclasses.dataclass(frozen=True)
class Options:
    """Time the step of jsparse tune on one device, on plain text and on packed records of random lengths."""

    model: Literal["llama-tiny", "llama-1b", "llama-8b"] = "llama-1b"
    """The model and batch. The weights are random."""
    shortest: int = 50
    """Tokens in the shortest record."""
    longest: int = 500
    """Tokens in the longest."""
    runs: tuple[Literal["packed", "masked"], ...] = ("packed",)
    """packed is as in a run. masked keeps the records apart by a mask, as a run does before Hopper."""
    active_fraction: float = 0.25
    """Share of the columns that trains."""
    device: str = "auto"
    """cpu, gpu, cuda or tpu; auto takes the best that is present."""
    json: bool = False
    """Print one JSON object instead of the table."""

    def __post_init__(self) -> None:
        check_range(self, "shortest", 2)
        check_range(self, "longest", self.shortest, 2**14)


def run(options: Options) -> None:
    from jsparse.bench.recipes import parse_recipe
    from jsparse.cli.bench_train import measure_times

    execution, shape = fields_for(Execution, options, data_parallel=1), LLAMAS[options.model]
    recipe = parse_recipe(f"window,active_fraction={options.active_fraction}", tuning=True)
    packed = random_records(shape, options.shortest, options.longest)
    most = {"plain": None, "packed": packed.max_segments, "masked": packed.length}
    trainers = {
        name: recipe.trainer(shape._replace(max_segments=most[name]), execution) for name in ("plain", *options.runs)
    }
    timings = measure_times(trainers, dict.fromkeys(options.runs, ShuffledEpochs(packed, shape.batch_size, 0)))
    device, plain = trainers["plain"].device_kind, timings["plain"].step_ms
    if options.json:
        results = {
            name: {"step_ms": t.step_ms, "ratio": t.step_ms / plain, "peak_gib": t.peak_gib}
            for name, t in timings.items()
        }
        print(json.dumps({"model": options.model, "device": device, "fill": packed.fill, "results": results}))
        return
    title = f"{options.model}, {device}; the records fill {packed.fill:.1%} of their rows"
    table = Table("Run", "Step (ms)", "Against plain text", "Peak (GiB)", title=title)
    for name, t in timings.items():
        table.add_row(name, f"{t.step_ms:.2f}", f"{t.step_ms / plain:.3f}x", f"{t.peak_gib:.2f}")
    Console().print(table)
