"""Whether a run's weights can be divided among its replicas."""

import math

from jsparse.checks import divisors
from jsparse.chunks.layer import ChunkLinear
from jsparse.config.training import Optimizer, Sparsity
from jsparse.models.lora import LoRALinear
from jsparse.parallel.divided import divide
from jsparse.training.anatomy import Anatomy
from jsparse.training.methods.choice import uses_chunks


def why_not_divided(
    sparsity: Sparsity, optimizer: Optimizer, anatomy: Anatomy, replicas: int, *, own_rule: bool
) -> str | None:
    """What keeps `shard_weights` from serving the run, if anything does."""
    rows = [anatomy.shard_rows(name) for name in anatomy.weights_of(ChunkLinear | LoRALinear)]
    if anatomy.roles.resting_dtype is None:
        return "cannot serve your own model, which may read its weights outside its layers"
    if uses_chunks(sparsity) or anatomy.variables:
        return "serves a window, `lora` and dense training, and neither chunks nor sparse weights"
    if own_rule and not sparsity.lora:
        return "would show an optax rule as `optimizer` only a replica's rows"
    if optimizer.optimizer != "adam" and not (sparsity.lora or sparsity.method == "window"):
        return f"cannot serve dense training with `optimizer` {optimizer.optimizer}, which needs whole matrices"
    if (common := math.gcd(*rows)) % replicas:
        return f"needs replicas that divide the rows of every layer: not {replicas}, but one of {divisors(common)}"
    return None


def divide_layers(anatomy: Anatomy) -> None:
    for layer in anatomy.weights_of(ChunkLinear | LoRALinear).values():
        divide(layer, anatomy.replicas)
