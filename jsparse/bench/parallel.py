"""What a sharded step exchanges and holds, read from the program without running it or allocating its state."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from jsparse.bench.collectives import collectives
from jsparse.bench.shapes import Shape
from jsparse.bench.train import bench_trainer, peak_bytes
from jsparse.config.training import Execution
from jsparse.parallel.mesh import DATA, MODEL, AnyMesh, make_mesh
from jsparse.training.placement import device_bytes
from jsparse.training.trainer import Trainer


class Traffic(NamedTuple):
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
) -> dict[str, Traffic]:
    """The dense and the sparse step, with `shape.batch_size` sequences a replica.

    They are compiled for `devices`. With `None` they are lowered for H100 cards that need not exist.
    """
    shape = shape._replace(batch_size=shape.batch_size * replicas)
    mesh: AnyMesh
    if devices is None:
        card = AbstractDevice("NVIDIA H100", None, "gpu")
        mesh = AbstractMesh((replicas, shards), (DATA, MODEL), (AxisType.Auto,) * 2, abstract_device=card)
    else:
        mesh = make_mesh(devices, shards=shards, replicas=replicas, batch_size=shape.batch_size, micro_batches=1)
    modes, execution = {"dense": "dense_baseline", "sparse": "sparse_full_dX"}, Execution(steps_per_call=1)
    return {name: _measure(bench_trainer(shape, mode, fraction, execution, mesh)) for name, mode in modes.items()}


def _measure(trainer: Trainer) -> Traffic:
    if isinstance(trainer.mesh, AbstractMesh):
        hlo, peak = trainer.lower(trainer.method.variant(0)).as_text("hlo"), None
    else:
        hlo, peak = trainer.compiled(0).as_text(), peak_bytes(trainer.compiled(0))
    exchanged = [c for c in collectives(hlo) if len(c.group) > 1]
    among_shards = tuple(range(trainer.mesh.shape[MODEL]))
    tensor = sum(c.bytes for c in exchanged if c.group == among_shards)
    data = sum(c.bytes for c in exchanged if c.group != among_shards)

    state = trainer.placed_state
    # Embeddings, norms and the head are exchanged in full in both modes, as float32, the type of their masters.
    others = device_bytes(
        [leaf for name, leaf in state.params.items() if not (".attn.c_" in name or ".mlp.c_" in name)]
    )
    return Traffic(tensor, data, max(data - others, 0), device_bytes(state), peak)
