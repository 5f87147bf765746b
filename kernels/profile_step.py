"""Profile the real train step on random weights, and print where its time goes as a table for the docs.

python kernels/profile_step.py --model llama-1b --precision fp8
"""

import collections
import dataclasses
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jax

from jsparse.bench.quality import parse_recipe
from jsparse.bench.shapes import LLAMAS, SHAPES, shape_of
from jsparse.bench.train import random_batches, tuning_trainer
from jsparse.checks import check_range
from jsparse.cli.flags import parse
from jsparse.cli.main import one_line_errors
from jsparse.implementations import ImplementationOrAuto
from jsparse.training.trainer import Trainer

WARM_UP = 3
PARTS = {
    "Head and loss": r'op_name="[^"]*[/(]head[/)]',
    "Attention, with rotary positions": r'op_name="[^"]*[/(]attention[/)]',
    "Muon or Adam, and the update": r'\A(?!.*op_name="[^"]*jvp\().*op_name="jit',
    "Matmuls": r'__cublas|mosaic_gpu| dot\(|op_name="[^"]*chunk_d[wx]',
    "Norms and activations": r'op_name="[^"]*[/(](norm|activation)[/)]',
    "Casts and scales": r'op_name="[^"]*[/(]cast[/)]',
    "Rest": "",
}
"""A kernel belongs to the first part that any operation in it matches. The words are the model's `jax.named_scope`s."""


@dataclasses.dataclass(frozen=True)
class Options:
    """Give the time of a step's kernels by part, without the gaps between them, and without moves."""

    model: str = "llama-1b"
    """A shape of jsparse bench, or any family's config.json."""
    recipe: str = "window,active_fraction=0.1"
    """Settings of jsparse tune, written as in jsparse bench quality, such as lora=16."""
    precision: Literal["auto", "bf16", "fp8", "int8"] = "fp8"
    """The precision of the forward and dX matmuls."""
    implementation: ImplementationOrAuto = "auto"
    """Back end of the kernels; xla uses none of jsparse's own."""
    steps: int = 10
    """Steps to take the mean of."""
    longest: int = 0
    """Also list so many kinds of kernel, the longest first."""

    def __post_init__(self) -> None:
        check_range(self, "steps", 1)
        check_range(self, "longest", 0)


def operations(program: str) -> dict[str, str]:
    """Return the text of each operation of a compiled program, followed by that of those which are fused in it."""
    bodies = dict(re.findall(r"^%(\S+) [^\n]*\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL))
    lines = re.findall(r"^ +(?:ROOT )?%(\S+) = (.*)", program, re.MULTILINE)
    return {
        name: "\n".join([line, *map(bodies.__getitem__, re.findall(r"calls=%([\w.-]+)", line))]) for name, line in lines
    }


def part_of(operation: str) -> str:
    return next(part for part, pattern in PARTS.items() if re.search(pattern, operation, re.DOTALL))


def profile(trainer: Trainer, steps: int) -> collections.Counter[tuple[str, str]]:
    """Measure the milliseconds a step, by part and kind of kernel. Step 0 is repeated, so that no move comes."""
    state, batches = trainer.init(0), random_batches(trainer)

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(trainer.take_steps(state, batches, range(1)))

    for _ in range(WARM_UP):
        step()
    texts, times = operations(trainer.compiled(0).as_text()), collections.Counter[tuple[str, str]]()
    for name, microseconds in operation_microseconds(step, steps).items():
        text = texts.get(name, "")
        if not re.match(r".*? (while|call|conditional)\(", text):  # What runs inside these has its own time.
            kind = re.sub(r"[._]\d+|\{[^}]*\}|/\*.*?\*/", "", f"{name} {re.split(r' [a-z-]+[(]', text)[0]}")
            times[part_of(text), kind] += microseconds / 1e3  # type: ignore[assignment]
    if int(state.opt_state.count) != int(state.step):
        raise FloatingPointError("a profiled step was not finite, so its time says nothing")
    return times


def main(options: Options) -> None:
    shape = (SHAPES | LLAMAS).get(options.model) or shape_of(options.model)
    settings = {"precision": options.precision, "implementation": options.implementation}
    trainer = tuning_trainer(shape, settings | {"data_parallel": 1, "steps_per_call": 1} | parse_recipe(options.recipe))
    times = profile(trainer, options.steps)
    parts = {part: sum(ms for (its, _), ms in times.items() if its == part) for part in PARTS} | {"All": times.total()}
    print(f"{trainer.device_kind}, JAX {jax.__version__}\n")
    print(f"| `{options.model}`, `{options.recipe}`, {options.precision} | ms | Share |\n| --- | --- | --- |")
    for part, ms in parts.items():
        print(f"| {part} | {ms:.2f} | {ms / times.total():.0%} |")
    for (part, kind), ms in times.most_common(options.longest):
        print(f"{ms:8.3f}  {part}: {kind[:100]}")


def operation_microseconds(call: Callable[[], object], repeats: int) -> dict[str, float]:
    """Measure the mean time of each operation in a `call`, by its name in the program.

    `call` must wait for its results.

    On a GPU it is that of the operation's kernels and copies. What belongs to no operation goes by its own name.
    """
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(repeats):
                call()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    gpu, times = jax.default_backend() == "gpu", collections.defaultdict[str, float](float)
    lines = (line for plane in trace.planes for line in plane.lines if not gpu or line.name.startswith("Stream"))
    for event in (event for line in lines for event in line.events):
        name = dict(event.stats).get("hlo_op", event.name if gpu else None)
        if name:
            times[name] += event.duration_ns / 1e3 / repeats
    if not times:
        raise RuntimeError("the profiler saw no operation; on a GPU it needs CUPTI")
    return times


if __name__ == "__main__":
    # In a CUDA graph, the profiler could not tell which operation a kernel belongs to.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_gpu_enable_command_buffer="
    with one_line_errors("profile_step.py"):
        main(parse(Options, sys.argv[1:], prog="profile_step.py"))
