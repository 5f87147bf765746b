"""What the devices exchange in a step, counted in its trace."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core

from jsparse.kernels.jax_private import dce_jaxpr
from jsparse.parallel.mesh import DATA, MODEL
from jsparse.printable import format_size
from jsparse.training.trainer import Trainer

_SUMS = "psum", "psum_invariant", "pmax", "pmin"
_ONE_WAY = "all_gather", "all_gather_invariant", "reduce_scatter", "all_to_all"


class Exchange(NamedTuple):
    primitive: str
    axis: str
    bytes: int
    """The size of the array where it is largest: after a gather, and before a scatter."""


class Communication(NamedTuple):
    """Bytes that each device sends in a step, if collectives take the shortest way round a ring."""

    weights: int
    """What FSDP gathers."""
    gradients: int
    """What is summed over the replicas."""
    muon: int
    """Rows of the windows that the replicas trade for whole strips."""
    shards: int
    """All that the tensor-parallel shards exchange."""

    def __str__(self) -> str:
        names = "gathered weights", "gradients", "Muon's updates", "among tensor-parallel shards"
        return ", ".join(f"{name} {format_size(size)}" for name, size in zip(names, self, strict=True) if size)


def exchanges(trainer: Trainer) -> list[Exchange]:
    """List the collectives in a call of the run's usual step, with every turn of a loop."""
    jaxpr = trainer.trace(trainer.method.variant(trainer.method.steady_from)).jaxpr.jaxpr
    live, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return [exchange for exchange in _walk(live, 1) if trainer.mesh.shape[exchange.axis] > 1]


def communication(trainer: Trainer) -> Communication:
    sent = dict.fromkeys(Communication._fields, 0)
    for primitive, axis, size in exchanges(trainer):
        among_replicas = "weights" if "gather" in primitive else "muon" if primitive == "all_to_all" else "gradients"
        devices, rounds = trainer.mesh.shape[axis], 2 if primitive in _SUMS else 1
        sent["shards" if axis == MODEL else among_replicas] += rounds * size * (devices - 1) // devices
    return Communication(*(size // trainer.steps_per_call for size in sent.values()))


def _walk(jaxpr: Any, turns: int) -> Iterator[Exchange]:
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name in _SUMS + _ONE_WAY:
            axes = params.get("axes") or params["axis_name"]
            sides = equation.invars, equation.outvars
            size = max(sum(var.aval.size * var.aval.dtype.itemsize for var in side) for side in sides)
            yield from (Exchange(name, axis, turns * size) for axis in (DATA, MODEL) if axis in axes)
        for inner in core.jaxprs_in_params(params):
            yield from _walk(inner, turns * (params["length"] if name == "scan" else 1))
