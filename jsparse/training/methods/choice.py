"""Finds the method that the settings ask for."""

import dataclasses
import importlib
from typing import Any

from jsparse.chunks.selection import DENSE_FROM
from jsparse.config.training import Sparsity
from jsparse.tasks.pruned import PrunedTask
from jsparse.tasks.task import Task
from jsparse.training.methods.base import Method
from jsparse.training.methods.compact import CompactChunkMethod
from jsparse.training.methods.pruned import GradualPruning, Regrowth


def uses_chunks(config: Sparsity) -> bool:
    return config.method == "chunks" and config.active_fraction < DENSE_FROM


def freezes_embeddings(config: Sparsity) -> bool:
    pooled = uses_chunks(config) and config.optimizer_state == "compact"
    return not config.train_embeddings and bool(config.lora or config.method == "window" or pooled)


def tuned_tokens(config: Sparsity) -> tuple[int, ...]:
    """Return the ids whose rows train apart from their tables, ascending."""
    return tuple(sorted(set(config.train_tokens))) if freezes_embeddings(config) else ()


def method_class(config: Sparsity, task: Task) -> type[Method]:
    """A method is the `METHOD` of the module in this package that has its name."""
    if isinstance(task, PrunedTask):
        return Regrowth if task.pruning.stores_sparse else GradualPruning
    if uses_chunks(config) and config.optimizer_state == "compact":
        return CompactChunkMethod
    name = (
        "lora"
        if config.lora
        else "window"
        if config.method == "window"
        else "chunks"
        if uses_chunks(config)
        else "full"
    )
    return importlib.import_module(f"{__package__}.{name}").METHOD


def with_policy(config: Sparsity, policy: Any) -> Sparsity:
    """Put a user's own `policy` in place of the one that `config` names."""
    if not uses_chunks(config):
        raise ValueError("`policy` picks chunks, and this run has none; give `method` chunks and an `active_fraction`")
    return dataclasses.replace(config, policy=policy)
