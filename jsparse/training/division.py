"""Whether a run's weights can be divided among its replicas."""

import math

from jsparse.checks import divisors
from jsparse.config.training import Optimizer, Sparsity
from jsparse.layers.fsdp import divide
from jsparse.layers.linear import ChunkLinear
from jsparse.layers.lora import LoRALinear
from jsparse.training.methods.choice import uses_chunks
from jsparse.training.model_info import ModelInfo


def why_not_divided(
    sparsity: Sparsity, optimizer: Optimizer, model_info: ModelInfo, replicas: int, *, own_rule: bool
) -> str | None:
    """What keeps `shard_weights` from serving the run, if anything does."""
    rows = [model_info.shard_rows(name) for name in model_info.weights_of(ChunkLinear | LoRALinear)]
    if model_info.roles.frozen_dtype is None:
        return "cannot serve your own model, which may read its weights outside its layers"
    if uses_chunks(sparsity) or model_info.variables:
        return "serves a window, `lora` and dense training, and neither chunks nor sparse weights"
    if own_rule and not sparsity.lora:
        return "would show an optax rule as `optimizer` only a replica's rows"
    if optimizer.optimizer != "adam" and not (sparsity.lora or sparsity.method == "window"):
        return f"cannot serve dense training with `optimizer` {optimizer.optimizer}, which needs whole matrices"
    if (common := math.gcd(*rows)) % replicas:
        return f"needs replicas that divide the rows of every layer: not {replicas}, but one of {divisors(common)}"
    return None


def divide_layers(model_info: ModelInfo) -> None:
    for layer in model_info.weights_of(ChunkLinear | LoRALinear).values():
        divide(layer, model_info.replicas)
