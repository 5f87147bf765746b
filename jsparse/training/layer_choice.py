"""Chooses a run's 8-bit matmuls, quantised weights and FSDP, and says why where one of them cannot serve."""

import math

from jsparse.checks import divisors
from jsparse.config.methods import MethodConfig
from jsparse.config.training import Execution
from jsparse.kernels import dispatch
from jsparse.layers.formats import FP8Format, Int8Format, WeightFormat
from jsparse.parallel.mesh import DATA, MODEL, AnyMesh, processes_of, shards_span_processes
from jsparse.tasks.task import Task
from jsparse.training.methods.base import Method

LEAST_FP8_WIDTH = 1152
"""8 bits were faster from this width on. Matmuls grow with the square of the width, and casts with the width."""

_OWN_MODEL = "cannot serve your own model, which may read its weights outside its layers"


def choose_format(task: Task, config: MethodConfig, execution: Execution, mesh: AnyMesh) -> WeightFormat:
    """Resolve `precision` and `resting_precision` for the device that is being traced for."""
    fp8_matmul = takes_fp8(execution, task)
    obstacle = why_not_quantized(task, config, mesh, fsdp=execution.shard_weights)
    if execution.precision == "int8" and obstacle:
        raise ValueError(f"`precision` int8 {obstacle}; give `precision` bf16")
    if takes_int8(execution, task) and not obstacle:
        return Int8Format(most_shards=task.most_shards)
    if execution.resting_precision == "fp8" and obstacle:
        raise ValueError(f"`resting_precision` fp8 {obstacle}; leave it out")
    wanted = execution.resting_precision == "fp8" or (execution.resting_precision == "auto" and fp8_matmul)
    return FP8Format(fp8_matmul) if wanted and not obstacle else WeightFormat(fp8_matmul)


def takes_fp8(execution: Execution, task: Task) -> bool:
    if execution.precision != "auto":
        return execution.precision == "fp8"
    return _gains_by_eight_bits(execution, task) and dispatch.has_fp8()


def takes_int8(execution: Execution, task: Task) -> bool:
    """`auto` takes int8 on Ampere, which has units for it and none for fp8, unless the weights must rest otherwise."""
    if execution.precision != "auto":
        return execution.precision == "int8"
    is_free = execution.resting_precision == "auto"
    return is_free and _gains_by_eight_bits(execution, task) and dispatch.on_nvidia() and not dispatch.has_fp8()


def _gains_by_eight_bits(execution: Execution, task: Task) -> bool:
    return task.matmul_width >= LEAST_FP8_WIDTH and execution.dtype != "float32"


def why_not_quantized(task: Task, config: MethodConfig, mesh: AnyMesh, *, fsdp: bool) -> str | None:
    """Say what keeps the devices from holding the blocks' matrices in 8 bits, if anything does."""
    if not config.freezes_matrices:
        return "needs `method` window or `lora`"
    if task.user_built:
        return _OWN_MODEL
    if shards_span_processes(mesh):
        return "needs the `tensor_parallel` shards of a layer in one process"
    if fsdp and mesh.shape[DATA] > 1 and mesh.shape[MODEL] > 1 and len(processes_of(mesh)) > 1:
        return "cannot go with both `shard_weights` and `tensor_parallel` in several processes"
    return None


def why_not_offloaded(
    task: Task, config: MethodConfig, execution: Execution, mesh: AnyMesh, custom_optimizer: bool
) -> str | None:
    """Say what keeps the blocks' matrices from lying on the host, if anything does."""
    if not config.freezes_matrices:
        return "needs `method` window or `lora`"
    if task.user_built:
        return _OWN_MODEL
    if not task.stacks.blocks:
        return "needs a model whose blocks repeat, and take nothing but the result of the block before"
    if mesh.size > 1 or execution.shard_weights:
        return "runs on one device; for several, give `shard_weights` in its place"
    return "would show an optax `optimizer` only one block at a time" if custom_optimizer else None


def why_not_fsdp(method: Method, replicas: int) -> str | None:
    """Say what keeps `shard_weights` from serving the run, if anything does."""
    if method.objective.task.user_built:
        return _OWN_MODEL
    if obstacle := method.why_not_fsdp():
        return obstacle
    info = method.model_info
    common = math.gcd(*map(info.shard_rows, info.block_layers), *info.experts.values())
    if common % replicas:
        what = "the experts and the rows" if info.experts else "the rows"
        return f"needs replicas that divide {what} of every layer: not {replicas}, but one of {divisors(common)}"
    return None
