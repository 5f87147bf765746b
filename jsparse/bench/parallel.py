"""What a sharded step exchanges and holds, read from the program without running it or allocating its state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh

from jsparse.bench.recipes import parse_recipe
from jsparse.bench.shapes import Shape
from jsparse.bench.train import bench_trainer, peak_bytes
from jsparse.config.training import Execution
from jsparse.parallel.mesh import DATA, MODEL, AnyMesh, abstract_mesh, make_mesh
from jsparse.training.communication import exchanges
from jsparse.training.placement import device_bytes
from jsparse.training.trainer import Trainer


class Communication(NamedTuple):
    """Bytes for one device and one step. Exchanged bytes are the sizes of the arrays that are reduced."""

    tensor_bytes: int
    """Exchanged among the shards of a layer."""
    data_bytes: int
    """Exchanged among the replicas."""
    block_bytes: int
    """The part of `data_bytes` that is the gradient of the blocks' linear layers."""
    state_bytes: int
    """Weights, their rounded copies, and optimizer state."""
    peak_bytes: int | None
    """The state and all temporaries. Known only for a compiled step."""


def compare(
    shape: Shape, replicas: int, shards: int, fraction: float, devices: Sequence[Any] | None
) -> dict[str, Communication]:
    """The dense step, that of chunks and that of a window, with `shape.batch_size` sequences a replica.

    They are compiled for `devices`. With `None` they are lowered for H100 cards that need not exist.
    """
    shape = shape._replace(batch_size=shape.batch_size * replicas)
    mesh: AnyMesh
    if devices is None:
        mesh = abstract_mesh(replicas, shards)
    else:
        mesh = make_mesh(devices, shards=shards, replicas=replicas, batch_size=shape.batch_size, micro_batches=1)
    modes, execution = {"dense": "dense_baseline", "sparse": "sparse_full_dX"}, Execution(steps_per_call=1)
    trainers = {name: bench_trainer(shape, mode, fraction, execution, mesh) for name, mode in modes.items()}
    window = parse_recipe(f"window,active_fraction={fraction},optimizer=muon", tuning=False)
    trainers["window"] = window.trainer(shape, execution, mesh=mesh)
    return {name: _measure(trainer) for name, trainer in trainers.items()}


def _measure(trainer: Trainer) -> Communication:
    peak = peak_bytes(trainer.compiled(0)) if isinstance(trainer.mesh, Mesh) else None
    exchanged = exchanges(trainer)
    tensor, data = (sum(exchange.bytes for exchange in exchanged if exchange.axis == axis) for axis in (MODEL, DATA))

    state = trainer.placed_state
    # Embeddings, norms and the head are exchanged in full in all modes, as float32, the type of their masters.
    others = device_bytes(
        [leaf for name, leaf in state.params.items() if not (".attn.c_" in name or ".mlp.c_" in name)]
    )
    return Communication(tensor, data, max(data - others, 0), device_bytes(state), peak)
