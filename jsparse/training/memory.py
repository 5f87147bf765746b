"""Whether a run fits its devices, judged before anything is compiled or loaded."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from jsparse.checks import list_divisors
from jsparse.config.training import GIB, MEMORY_OPTIONS, Execution
from jsparse.parallel.mesh import DATA, is_memory_share_chosen
from jsparse.printable import format_size
from jsparse.training.host_memory import HostPlan, host_capacity, host_limit, plan_host, why_host_is_too_small
from jsparse.training.methods.window import WindowState
from jsparse.training.placement import device_bytes, held_bytes
from jsparse.training.trainer import Trainer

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
    if execution.passes == 1:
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
    if masters and trainer.execution.offloads:  # It works on one block at a time.
        matrices, windows = held_bytes([state.params[name] for name in masters]), held_bytes(masters)
        block = (matrices + (1 + copies) * windows) / trainer.layers.stacks.repeats
        return int(max(gradients, exchange) + block)
    return int(max(gradients + copies * largest, exchange + copies * device_bytes(masters)))


def fits_with_margin(trainer: Trainer, options: Mapping[str, Any], extra_bytes: int = 0) -> bool:
    plan, limit = plan_memory(trainer, options), _limit(trainer)
    margin = (GPU_MARGIN if trainer.platform == "gpu" else MARGIN) - 1
    return limit is None or plan.total + margin * plan.activations + extra_bytes <= limit


def host_plan(trainer: Trainer, options: Mapping[str, Any] | None = None, processes: int | None = None) -> HostPlan:
    activations = _held(trainer, dataclasses.replace(trainer.execution, **options or {}))[1]
    return plan_host(trainer, activations, processes or jax.process_count())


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
    host = host_plan(trainer)
    on_host = f"; on the host: {host}{_of(host_limit(trainer.execution))}" if sum(host) > host.saving else ""
    return f"Memory for each device: {plan_memory(trainer)}{_of(_limit(trainer))}{on_host}"


def why_too_large(trainer: Trainer, processes: int | None = None) -> str | None:
    plan, limit = plan_memory(trainer), _limit(trainer)
    if limit is None or plan.total <= limit:
        return why_host_is_too_small(host_plan(trainer, processes=processes), trainer.execution)
    return (
        f"the run needs at least {format_size(plan.total)} on each device ({plan}), and one has {format_size(limit)}; "
        + _advice(trainer, limit - plan.total + plan.activations)
    )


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
    if trainer.may_offload:
        smaller = f"`offload`, {smaller}"
    if trainer.may_offload_optimizer:
        smaller = f"`offload_optimizer`, {smaller}"
    if trainer.may_quantize:
        smaller = f"`resting_precision` fp8, {smaller}"
    if trainer.may_shard:
        smaller = f"`shard_weights`, {smaller}"
    if room > 0:
        smaller += f", a shorter `block_size` with `remat` `grad_accum` {rows}"
    more = "more devices" if trainer.execution.shard_weights else "more devices with `tensor_parallel`"
    return f"give {smaller}, or use {more}{about_unused_memory(trainer)}"


def about_unused_memory(trainer: Trainer) -> str:
    """Return the end of a message about too little memory, if JAX has its own default, as it has in Python."""
    is_chosen = trainer.execution.device_memory or is_memory_share_chosen()
    hint = "; JAX takes only 75% of a card, and XLA_CLIENT_MEM_FRACTION=0.9 gives it more"
    return hint if trainer.platform == "gpu" and not is_chosen else ""


def activation_bytes(trainer: Trainer, options: Mapping[str, Any]) -> int:
    """Estimate the most that one micro-batch holds on a device, with the weights that it gathers or streams."""
    execution = dataclasses.replace(trainer.execution, **options)
    waiting = _micro_batch(trainer, execution) * (execution.grad_accum - 1)
    weights = _gathered_bytes(trainer) + _streamed_bytes(trainer, execution)
    return _held(trainer, execution)[0] + weights + _batch_bytes(trainer, waiting)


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


def _streamed_bytes(trainer: Trainer, execution: Execution) -> int:
    """Count the offloaded matrices in use and those under way, and the sums of their micro-batches' gradients."""
    if not execution.offloads:
        return 0
    state = trainer.placed_state
    matrices = held_bytes([state.params[name] for name in trainer.method.offload.matrices])
    sums = trainer.method.gradient_bytes(state, execution.grad_accum) if execution.grad_accum > 1 else 0
    return (2 * matrices + sums) // trainer.layers.stacks.repeats


def _limit(trainer: Trainer) -> float | None:
    given = trainer.execution.device_memory
    return given * GIB if given else capacity(trainer.mesh.local_devices)


def capacity(devices: list[Any]) -> int | None:
    """Return a device's memory. CPU devices share the host's."""
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit")
    limit = host_capacity()
    return None if limit is None else limit // len(devices)
