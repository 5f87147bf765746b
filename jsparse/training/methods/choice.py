"""The method that the settings ask for."""

from typing import Any

from jsparse.chunks.selection import DENSE_FROM, as_policy
from jsparse.config.training import Sparsity
from jsparse.layers.chunks import chunk_layout
from jsparse.optim.factory import OptimizerFactory
from jsparse.tasks.pruned import PrunedTask
from jsparse.training.methods.base import Method
from jsparse.training.methods.chunk_plan import SparsePlan
from jsparse.training.methods.chunks import ChunkMethod
from jsparse.training.methods.compact import CompactChunkMethod
from jsparse.training.methods.lora import LoRAMethod
from jsparse.training.methods.pruned import GradualPruning, Regrowth
from jsparse.training.methods.window import WindowMethod
from jsparse.training.objective import Objective


def uses_chunks(config: Sparsity) -> bool:
    return config.method == "chunks" and config.active_fraction < DENSE_FROM


def freezes_embeddings(config: Sparsity) -> bool:
    pooled = uses_chunks(config) and config.optimizer_state == "compact"
    return not config.train_embeddings and bool(config.lora or config.method == "window" or pooled)


def tuned_tokens(config: Sparsity) -> tuple[int, ...]:
    """The ids whose rows train apart from their tables, ascending."""
    return tuple(sorted(set(config.train_tokens))) if freezes_embeddings(config) else ()


def make_method(objective: Objective, rule: OptimizerFactory, config: Sparsity, policy: Any = None) -> Method:
    """`policy` takes the place of the one that `config` names."""
    model_info, chosen = objective.model_info, as_policy(config.policy if policy is None else policy)
    if rule.custom is not None and model_info.axis.size > 1:
        raise ValueError("an optax rule as `optimizer` would see only a shard's piece; leave out `tensor_parallel`")
    if policy is not None and not uses_chunks(config):
        raise ValueError("`policy` picks chunks, and this run has none; give `method` chunks and an `active_fraction`")
    if isinstance(task := objective.task, PrunedTask):
        return (Regrowth if task.pruning.stores_sparse else GradualPruning)(objective, rule, task)
    if (config.lora or config.method == "window" or uses_chunks(config)) and not model_info.row_parts:
        raise ValueError(
            f"{type(model_info.model).__name__} has no ChunkLinear layer; call jsparse.sparsify on it first"
        )
    if config.lora:
        return LoRAMethod(objective, rule, config)
    if config.method == "window":
        return WindowMethod(objective, rule, config)
    if not uses_chunks(config):
        return Method(objective, rule, model_info.storage(frozen=()))
    plan = SparsePlan(
        chunk_layout(model_info.model, config.chunk_size), config, chosen, model_info.splits, model_info.axis
    )
    return (CompactChunkMethod if plan.compact else ChunkMethod)(objective, rule, plan)
