"""Finds the method that the settings ask for."""

import dataclasses
import importlib
from typing import Any

from jsparse.config.methods import Chunks, MethodConfig
from jsparse.tasks.pruned import PrunedTask
from jsparse.tasks.task import Task
from jsparse.training.methods.base import Method
from jsparse.training.methods.compact import CompactChunkMethod
from jsparse.training.methods.pruned import GradualPruning, Regrowth


def method_class(config: MethodConfig, task: Task) -> type[Method]:
    """A method is the `METHOD` of the module in this package that has its name."""
    if isinstance(task, PrunedTask):
        return Regrowth if task.pruning.stores_sparse else GradualPruning
    if isinstance(config, Chunks) and config.optimizer_state == "compact":
        return CompactChunkMethod
    return importlib.import_module(f"{__package__}.{config.name}").METHOD


def with_policy(config: MethodConfig, policy: Any) -> Chunks:
    """Put a user's own `policy` in place of the one that `config` names."""
    if not isinstance(config, Chunks):
        raise ValueError("`policy` picks chunks, and this run has none; give `method` chunks and an `active_fraction`")
    return dataclasses.replace(config, policy=policy)
