"""Whether a run fits its devices, judged before anything is compiled or loaded."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jsparse.checks import list_divisors
from jsparse.config.training import MEMORY_OPTIONS, Execution
from jsparse.parallel.mesh import DATA
from jsparse.printable import format_size
from jsparse.training.methods.window import WindowState
from jsparse.training.placement import device_bytes
from jsparse.training.trainer import Trainer

GIB = 2**30
MARGIN, GPU_MARGIN = 1.5, 1.1
"""Wherever a choice depends on the activations, they are multiplied by this. The plan follows XLA's for a GPU."""
_COPY, _ROTATED_COPY = 1.25, 2
"""An update or a move holds a copy of what it changes, and some smaller arrays. int8 rotates that copy too."""
_WORTHWHILE = 0.9
"""A slower way must leave less than this share of the activations."""


class MemoryPlan(NamedTuple):
    """Bytes on each device at the run's peak. The first two are exact, and the others are estimates."""

    weights: int
    optimizer: int
    gradients: int
    activations: int
    update: int
    """What the optimizer's update or a window's move needs beyond the room of the gradients and the activations."""

    @property
    def total(self) -> int:
        return sum(self)

    def __str__(self) -> str:
        shown = self._asdict().items()
        return ", ".join(f"{name} {format_size(size)}" for name, size in shown if size or name != "update")


def plan_memory(trainer: Trainer, options: Mapping[str, Any] | None = None) -> MemoryPlan:
    """`options` are changes to the trainer's `MEMORY_OPTIONS`."""
    state, execution = trainer.placed_state, dataclasses.replace(trainer.execution, **options or {})
    weights = device_bytes((state.params, state.compute_params))
    (gradients, at_the_end), activations = _gradient_bytes(trainer, execution), activation_bytes(trainer, options or {})
    update = max(_update_bytes(trainer, at_the_end) - gradients - activations, 0)
    return MemoryPlan(weights, device_bytes(state) - weights, gradients, activations, update)


def _gradient_bytes(trainer: Trainer, execution: Execution) -> tuple[int, int]:
    """Count the gradients that lie beside the activations, and those that are there when the backward pass ends.

    Dense gradients of the blocks take the room of their activations, unless these are recomputed or lie in stacks.
    """
    method, state, stacked = trainer.method, trainer.placed_state, trainer.layers.stacks.blocks > 0
    own, dense = method.gradient_bytes(state, 1), method.trained(state.weights)
    tables = device_bytes([state.params[name] for name in dense if name in trainer.model_info.roles.embeddings])
    blocks = device_bytes([leaf for name, leaf in dense.items() if name not in trainer.model_info.roles.embeddings])
    if execution.grad_accum == 1:
        return own + tables + (blocks if stacked or execution.recomputes else 0), own + tables + blocks
    sums = method.gradient_bytes(state, execution.grad_accum)
    return sums + tables + (own + blocks if stacked or execution.recomputes else 0), sums


def _update_bytes(trainer: Trainer, gradients: int) -> int:
    """The optimizer holds the gradients and its largest update. A move holds the windows that come from the host."""
    state = trainer.placed_state
    masters = state.method_state.master if isinstance(state.method_state, WindowState) else {}
    largest = max(map(device_bytes, [*masters.values(), *trainer.method.trained(state.params).values()]), default=0)
    exchange = device_bytes(trainer.quantized.moving(state)) - device_bytes(state)
    copies = _ROTATED_COPY if masters and trainer.layers.format.scales_rows else _COPY
    return int(max(gradients + copies * largest, exchange + copies * device_bytes(masters)))


def fits_with_margin(trainer: Trainer, options: Mapping[str, Any], extra_bytes: int = 0) -> bool:
    plan, limit = plan_memory(trainer, options), _limit(trainer)
    margin = (GPU_MARGIN if trainer.platform == "gpu" else MARGIN) - 1
    return limit is None or plan.total + margin * plan.activations + extra_bytes <= limit


def memory_options(trainer: Trainer, free: Collection[str] = MEMORY_OPTIONS) -> Iterator[dict[str, Any]]:
    """Yield every change to the `free` settings that may save memory, from the fastest to the slowest."""
    execution, rows = trainer.execution, trainer.batch_size // trainer.mesh.shape[DATA]
    cuts = [{"grad_accum": n} for n in list_divisors(rows) if "grad_accum" in free and n > execution.grad_accum]
    yield from cuts
    leanest: dict[str, Any] = cuts[-1] if cuts else {}
    if not execution.recomputes:
        if "remat" not in free:
            return
        yield from (cut | {"remat": True} for cut in [{}, *cuts])
        leanest = leanest | {"remat": True}
    for name in ("tile_mlp",) if trainer.platform == "cpu" else ("tile_mlp", "offload_activations"):
        leaner = leanest | {name: True}
        if name in free and activation_bytes(trainer, leaner) < _WORTHWHILE * activation_bytes(trainer, leanest):
            leanest = leaner
            yield leanest


def format_settings(options: Mapping[str, Any]) -> str:
    return " ".join(f"`{name}`" if value is True else f"`{name}` {value}" for name, value in options.items())


def check_memory(trainer: Trainer) -> str:
    """Describe the memory plan. One that cannot fit is refused, with the settings that would help."""
    if refusal := why_too_large(trainer):
        raise ValueError(refusal)
    return f"Memory for each device: {plan_memory(trainer)}{_of(_limit(trainer))}{_on_the_host(trainer)}"


def why_too_large(trainer: Trainer) -> str | None:
    plan, limit = plan_memory(trainer), _limit(trainer)
    if limit is None or plan.total <= limit:
        return None
    return (
        f"the run needs at least {format_size(plan.total)} on each device ({plan}), and one has {format_size(limit)}; "
        + _advice(trainer, limit - plan.total + plan.activations)
    )


def _on_the_host(trainer: Trainer) -> str:
    originals = trainer.quantized.host_bytes(trainer.abstract_unsharded_state) // trainer.quantized.rows.parts
    inputs, limit = offloaded_bytes(trainer) * len(trainer.mesh.local_devices), _host_capacity()
    if limit is not None and originals > limit:
        raise ValueError(
            f"the originals of the 8-bit weights need {format_size(originals)} on the host, which has "
            f"{format_size(limit)}; give `resting_precision` bf16, or use a host with more memory"
        )
    if limit is not None and originals + inputs > limit:
        raise ValueError(
            f"`offload_activations` needs {format_size(inputs)} on the host, which has "
            f"{format_size(limit - originals)} for it; give a shorter `block_size`, or use a host with more memory"
        )
    sizes = {"originals of the 8-bit weights": originals, "activations": inputs}
    held = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items() if size)
    return held and f"; on the host: {held}{_of(limit)}"


def _of(limit: float | None) -> str:
    return "" if limit is None else f", of {format_size(limit)}"


def _advice(trainer: Trainer, room: float) -> str:
    """`room` is what the state leaves for activations."""
    for options in memory_options(trainer):
        if fits_with_margin(trainer, options):
            return f"give {format_settings(options)}"
    smaller, rows = trainer.method.smaller_state, trainer.batch_size // trainer.mesh.shape[DATA]
    if 0 < room < MARGIN * _batch_bytes(trainer, rows):
        return "give a lower `batch_size`"
    if trainer.may_quantize:
        smaller = f"`resting_precision` fp8, {smaller}"
    if trainer.may_shard:
        smaller = f"`shard_weights`, {smaller}"
    if room > 0:
        smaller += f", a shorter `block_size` with `remat` `grad_accum` {rows}"
    hint = "; JAX takes 75% of a card unless XLA_CLIENT_MEM_FRACTION says more" if trainer.platform == "gpu" else ""
    more = "more devices" if trainer.execution.shard_weights else "more devices with `tensor_parallel`"
    return f"give {smaller}, or use {more}{hint}"


def activation_bytes(trainer: Trainer, options: Mapping[str, Any]) -> int:
    """Estimate the most that one micro-batch holds on a device, with the weights that it gathers."""
    execution = dataclasses.replace(trainer.execution, **options)
    waiting = _micro_batch(trainer, execution) * (execution.grad_accum - 1)
    return _held(trainer, execution)[0] + _gathered_bytes(trainer) + _batch_bytes(trainer, waiting)


def offloaded_bytes(trainer: Trainer) -> int:
    """Count the activations that one device keeps on its host."""
    return _held(trainer, trainer.execution)[1]


def _held(trainer: Trainer, execution: Execution) -> tuple[int, int]:
    rows, model = _micro_batch(trainer, execution), trainer.model_info.model
    with trainer.target():
        return trainer.task.activation_bytes(model, rows, execution, trainer.method.inputs_kept)


def _micro_batch(trainer: Trainer, execution: Execution) -> int:
    return trainer.batch_size // trainer.mesh.shape[DATA] // execution.grad_accum


def _batch_bytes(trainer: Trainer, rows: int) -> int:
    """Count the inputs and targets in that many rows, since the other micro-batches wait on the device."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trainer.task.batch_shapes(rows)))


def _gathered_bytes(trainer: Trainer) -> int:
    """FSDP gathers the tables, and at most the two largest layers: one in use, and one under way."""
    model_info, weights = trainer.model_info, trainer.placed_state.weights
    layers = sorted(device_bytes(weights[name]) for name in model_info.fsdp_layers)[-2:]
    tables = device_bytes([weights[name] for name in model_info.fsdp_tables])
    return (tables + sum(layers)) * model_info.replicas.size if model_info.replicas.size > 1 else 0


def _limit(trainer: Trainer) -> float | None:
    given = trainer.execution.device_memory
    return given * GIB if given else capacity(trainer.mesh.local_devices)


def capacity(devices: list[Any]) -> int | None:
    """Return a device's memory. CPU devices share the host's."""
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit")
    limit = _host_capacity()
    return None if limit is None else limit // len(devices)


def _host_capacity() -> int | None:
    """Return the host's memory, or its container's."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)
