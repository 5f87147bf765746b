"""What a run holds in the memory of its host."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax

from jsparse.config.training import GIB, Execution
from jsparse.printable import format_size
from jsparse.training.placement import device_bytes, held_bytes
from jsparse.training.quantized import HOST_DTYPE

if TYPE_CHECKING:
    from jsparse.training.trainer import Trainer

_PINNED_SLACK = 1.6
"""XLA takes pinned memory in regions that double in size. It held up to this many times what was in use."""
_PINNED_LIMIT, _USUAL_PINNED_LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_PAST_THE_LIMIT = 1.25
"""XLA cuts its last region to fit that limit, so not all of the slack counts."""
_PROGRAM_BYTES, _PROGRAM_SHARE = 2.5 * GIB, 1 / 40
"""What CUDA, the programs and the transfers' buffers take: this, and a share of the arrays. It fits 1B to 30B."""
_ROOMY = 0.75
"""An offloaded run that would take more than this share of the host's memory keeps its originals in mapped files."""


class HostPlan(NamedTuple):
    """Bytes for each process."""

    offloaded: int
    activations: int
    originals: int
    """The bfloat16 originals of 8-bit weights, and the windows on their way to and from the devices."""
    saving: int
    """What is fetched for a checkpoint."""
    program: int
    mapped: int
    """Originals in files, which the system keeps in memory only as far as there is room."""

    @property
    def total(self) -> int:
        return sum(self) - self.mapped

    def __str__(self) -> str:
        originals = "originals of the 8-bit weights"
        names = "offloaded", "activations", originals, "while it saves", "the program", "in mapped files"
        return ", ".join(f"{name} {format_size(size)}" for name, size in zip(names, self, strict=True) if size)


def plan_host(trainer: "Trainer", activations: int, processes: int) -> HostPlan:
    """`activations` are the bytes that each device keeps on the host."""
    quantized, state, info = trainer.quantized, trainer.placed_state._replace(compute_params={}), trainer.model_info
    whole, devices = trainer.abstract_unsharded_state, trainer.mesh.size // processes
    parts = processes if info.fsdp_weights and info.axis.size == 1 else 1
    saved = quantized.detached(state)
    if trainer.layers.lora:  # Its checkpoints name the base.
        saved = saved._replace(params=trainer.method.trained(saved.params))
    # A process fetches what its cards hold, or all of the state if that is less.
    everything = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(quantized.detached(whole)))
    saving, originals = min(held_bytes(saved) * devices, everything), quantized.host_bytes(whole) // parts
    pinned = held_bytes(state) - device_bytes(state), activations * devices
    on_gpu = trainer.platform == "gpu"
    slack, program = (_PINNED_SLACK, _PROGRAM_BYTES + _PROGRAM_SHARE * (originals + saving)) if on_gpu else (1, 0)
    plan = HostPlan(int(slack * pinned[0]), int(slack * pinned[1]), originals, saving, int(program), 0)
    limit = host_limit(trainer.execution)
    if not trainer.execution.offloads or limit is None or plan.total <= _ROOMY * limit:
        return plan
    mapped = sum(map(info.size, quantized.names)) * HOST_DTYPE.itemsize
    return plan._replace(originals=originals - mapped, mapped=mapped)


def why_host_is_too_small(plan: HostPlan, execution: Execution) -> str | None:
    limit = host_limit(execution)
    if limit is None or plan.total <= limit:
        pinned = plan.offloaded + plan.activations
        if pinned <= _PAST_THE_LIMIT * GIB * float(os.environ.get(_PINNED_LIMIT, _USUAL_PINNED_LIMIT)):
            return None
        return f"the run needs {format_size(pinned)} of pinned memory; set {_PINNED_LIMIT}={pinned // GIB + 1}"
    advice = ""
    if plan.total - plan.activations <= limit:
        advice = "give a shorter `block_size` or a lower `batch_size`, or "
    elif plan.originals and not execution.offloads:
        advice = "give `resting_precision` bf16, or `offload`, which can keep the originals in mapped files, or "
    return (
        f"the run needs {format_size(plan.total)} on the host ({plan}), which has {format_size(limit)}; "
        f"{advice}use a host with more memory"
    )


def host_limit(execution: Execution) -> float | None:
    return execution.host_memory * GIB if execution.host_memory else host_capacity()


def host_capacity() -> int | None:
    """Return the host's memory, or its container's."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with contextlib.suppress(ValueError, OSError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits, default=None)
