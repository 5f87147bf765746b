"""`jsparse bench parallel`."""

import contextlib
import dataclasses
import json
import re
from typing import Any, Literal

from rich.console import Console
from rich.table import Table

from jsparse.bench.shapes import SHAPES

ShapeName = Literal["tiny", "shakespeare", "gpt2", "wide", "7b"]

_SAVINGS = {"sparse": "block_saving", "window": "window_saving"}


@dataclasses.dataclass(frozen=True)
class Options:
    """Count the bytes that each device exchanges and holds in a dense, a chunk and a window step. Nothing is run."""

    shape: ShapeName = "shakespeare"
    """The model that is compiled: for the accelerators if there are enough, else for virtual CPU devices."""
    meshes: tuple[str, ...] = ("4x1", "2x2", "1x4")
    """Its meshes, as replicas x shards."""
    large_shape: ShapeName = "7b"
    """The model that is only lowered, for H100 cards that need not be present."""
    large_meshes: tuple[str, ...] = ("8x1", "2x4", "64x1", "16x4", "8x8")
    """Its meshes; give the flag without a value to leave it out."""
    active_fraction: float = 0.1
    """Share of the blocks' weights that trains in a sparse step."""
    json: bool = False
    """Print one JSON object instead of the table."""


def run(options: Options) -> None:
    cases = [(options.shape, *_sizes(mesh), True) for mesh in options.meshes]
    needed = max((replicas * shards for _, replicas, shards, _ in cases), default=1)
    cases += [(options.large_shape, *_sizes(mesh), False) for mesh in options.large_meshes]

    import jax

    from jsparse.bench.parallel import compare

    with contextlib.suppress(RuntimeError):  # JAX has already started, so its devices are what they are.
        jax.config.update("jax_num_cpu_devices", needed)
    devices = jax.devices() if jax.device_count() >= needed else jax.devices("cpu")
    results: list[dict[str, Any]] = []
    with Console(stderr=True).status("Lowering and compiling"):
        for shape, replicas, shards, compiled in cases:
            modes = compare(SHAPES[shape], replicas, shards, options.active_fraction, devices if compiled else None)
            program = f"compiled for {devices[0].device_kind}" if compiled else "lowered for H100"
            row: dict[str, Any] = {"shape": shape, "mesh": f"{replicas}x{shards}", "program": program}
            for mode, key in _SAVINGS.items():
                row[key] = modes["dense"].block_bytes / modes[mode].block_bytes if replicas > 1 else None
            results.append(row | {mode: traffic._asdict() for mode, traffic in modes.items()})
    if options.json:
        print(json.dumps({"active_fraction": options.active_fraction, "results": results}))
    else:
        Console().print(_table(results))


def _sizes(mesh: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", mesh.lower())):
        raise ValueError(f"--meshes and --large_meshes take replicas x shards, such as 4x2, not {mesh!r}")
    return int(match[1]), int(match[2])


def _table(results: list[dict[str, Any]]) -> Table:
    columns = "Among shards", "Among replicas", "Of that, blocks", "State", "Peak"
    table = Table("Program", "Step", *columns, title="MB a device and step")
    for row in results:
        for mode, name in (("dense", f"{row['shape']} {row['mesh']}"), ("sparse", row["program"]), ("window", "")):
            saving = row.get(_SAVINGS.get(mode, ""))
            label = "" if saving is None else f", blocks {saving:.1f}x less"
            sizes = ("" if size is None else f"{size / 1e6:,.1f}" for size in row[mode].values())
            table.add_row(name, mode + label, *sizes, end_section=mode == "window")
    return table
