"""Whether a run fits its devices, judged before anything is compiled or loaded."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jsparse.checks import list_divisors
from jsparse.config.training import MEMORY_OPTIONS
from jsparse.parallel.mesh import DATA, MODEL
from jsparse.printable import format_size
from jsparse.training.placement import device_bytes
from jsparse.training.trainer import Trainer

GIB = 2**30
MARGIN = 1.5
"""The estimate of the activations is low, so it is multiplied by this wherever a choice depends on it."""


class MemoryPlan(NamedTuple):
    """Bytes on each device. The first two are exact. The others are estimates, which leave out short-lived arrays."""

    weights: int
    optimizer: int
    gradients: int
    activations: int

    @property
    def total(self) -> int:
        return sum(self)

    def __str__(self) -> str:
        return ", ".join(f"{name} {format_size(size)}" for name, size in self._asdict().items())


def plan_memory(trainer: Trainer, options: Mapping[str, Any] | None = None) -> MemoryPlan:
    """`options` are changes to the trainer's `MEMORY_OPTIONS`."""
    state = trainer.quantized.moving(trainer.placed_state)
    execution = dataclasses.replace(trainer.execution, **options or {})
    weights = device_bytes((state.params, state.compute_params))
    gradients = trainer.method.gradient_bytes(state, execution.grad_accum)
    return MemoryPlan(weights, device_bytes(state) - weights, gradients, activation_bytes(trainer, options or {}))


def fits_with_margin(trainer: Trainer, options: Mapping[str, Any], extra_bytes: int = 0) -> bool:
    plan, limit = plan_memory(trainer, options), _limit(trainer)
    return limit is None or plan.total + (MARGIN - 1) * plan.activations + extra_bytes <= limit


def memory_options(trainer: Trainer, free: Collection[str] = MEMORY_OPTIONS) -> Iterator[dict[str, Any]]:
    """Yield every change to the `free` settings that may save memory, from the fastest to the slowest."""
    execution, rows = trainer.execution, trainer.batch_size // trainer.mesh.shape[DATA]
    cuts = [{"grad_accum": n} for n in list_divisors(rows) if "grad_accum" in free and n > execution.grad_accum]
    yield from cuts
    if "remat" in free and not execution.remat:
        yield from (cut | {"remat": True} for cut in [{}, *cuts])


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
    needed = trainer.quantized.host_bytes(trainer.abstract_unsharded_state) // trainer.quantized.rows.parts
    limit = _host_capacity()
    if not needed:
        return ""
    if limit is not None and needed > limit:
        raise ValueError(
            f"the originals of the 8-bit weights need {format_size(needed)} on the host, which has "
            f"{format_size(limit)}; give `precision` bf16 `resting_precision` bf16, or use a host with more memory"
        )
    return f"; on the host: originals of the 8-bit weights {format_size(needed)}{_of(limit)}"


def _of(limit: float | None) -> str:
    return "" if limit is None else f", of {format_size(limit)}"


def _advice(trainer: Trainer, room: float) -> str:
    """`room` is what the state leaves for activations."""
    for options in memory_options(trainer):
        if MARGIN * activation_bytes(trainer, options) <= room:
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
    """Estimate what the forward pass of one micro-batch keeps, with the weights that it gathers."""
    execution = dataclasses.replace(trainer.execution, **options)
    rows, shards = trainer.batch_size // trainer.mesh.shape[DATA] // execution.grad_accum, trainer.mesh.shape[MODEL]
    with trainer.target():
        kept = trainer.task.activation_bytes(
            trainer.model_info.model, rows, shards, remat=execution.remat, inputs_kept=trainer.method.inputs_kept
        )
    return kept + _gathered_bytes(trainer) + _batch_bytes(trainer, rows * (execution.grad_accum - 1))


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
