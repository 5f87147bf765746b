"""Devices, and the mesh of data replicas by tensor-parallel shards."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding

from jsparse.checks import divisors

DATA, MODEL = "data", "model"
AnyMesh = Mesh | AbstractMesh
ON_HOST = "pinned_host"
"""JAX's name for the host's memory that a device can read and write. It is the spec of an array that lies there."""


def find_devices(device: str) -> list[Any]:
    """Return all devices of the kind that `--device` names, on every host."""
    try:
        return jax.devices({"auto": None, "cuda": "gpu"}.get(device, device))
    except RuntimeError:
        advice = "; for an NVIDIA card, install jsparse with its cuda extra" if device in ("gpu", "cuda") else ""
        raise ValueError(f"`device` {device}: JAX finds none; use `device` {jax.default_backend()}{advice}") from None


def is_memory_share_chosen() -> bool:
    """Return whether the environment tells JAX how much of a GPU to take."""
    return any(os.environ.get(f"{prefix}_CLIENT_MEM_FRACTION") for prefix in ("XLA", "XLA_PYTHON"))


def make_mesh(
    devices: Sequence[Any], *, shards: int, replicas: int | None, batch_size: int, micro_batches: int
) -> Mesh:
    """Make a `[replicas, shards]` mesh. Neighbouring devices, which have the fastest links, share a layer."""
    hosts = len({device.process_index for device in devices})
    replicas = count_replicas(len(devices), hosts, shards, replicas, batch_size, micro_batches)
    return Mesh(np.array(devices[: replicas * shards]).reshape(replicas, shards), (DATA, MODEL))


def count_replicas(
    devices: int, hosts: int, shards: int, replicas: int | None, batch_size: int, micro_batches: int
) -> int:
    """Return `replicas` if that fits, and by default as many as the devices and the batch allow."""
    if batch_size % micro_batches:
        raise ValueError(
            f"`grad_accum` {micro_batches} does not divide `batch_size` {batch_size}; use one of {divisors(batch_size)}"
        )
    if shards > devices:
        raise ValueError(f"`tensor_parallel` {shards} needs {shards} devices; use at most {devices}")
    rows = batch_size // micro_batches
    fitting = [n for n in range(1, devices // shards + 1) if rows % n == 0]
    if hosts > 1:  # A host without a device in the mesh would wait for ever.
        fitting = [n for n in fitting if n * shards == devices]
        if not fitting:
            raise ValueError(
                f"{hosts} processes must use all their {devices} devices: `tensor_parallel` must be one of "
                f"{divisors(devices)}, and `batch_size` a multiple of `grad_accum` times the devices over that"
            )
    if replicas is not None and replicas not in fitting:
        raise ValueError(
            f"`data_parallel` {replicas} does not fit {devices} devices with `tensor_parallel` {shards}, "
            f"`batch_size` {batch_size} and `grad_accum` {micro_batches}; use one of {', '.join(map(str, fitting))}"
        )
    return replicas or fitting[-1]


def abstract_mesh(replicas: int, shards: int, kind: str = "NVIDIA H100") -> AbstractMesh:
    """Make a mesh of cards that need not exist. A step can be lowered for it, and not run."""
    card = AbstractDevice(kind, None, "gpu")
    return AbstractMesh((replicas, shards), (DATA, MODEL), (AxisType.Auto,) * 2, abstract_device=card)


def shardings_on(mesh: AnyMesh, specs: Any) -> Any:
    """Turn a tree of `PartitionSpec`s and `ON_HOST`s into shardings."""

    def sharding(spec: Any) -> NamedSharding:
        return NamedSharding(mesh, jax.P(), memory_kind=ON_HOST) if spec is ON_HOST else NamedSharding(mesh, spec)

    return jax.tree.map(sharding, specs)


def on_device(sharding: Any) -> Any:
    """Return the sharding that an offloaded array takes in the device's memory. Any other stays as it is."""
    return NamedSharding(sharding.mesh, sharding.spec) if getattr(sharding, "memory_kind", "") == ON_HOST else sharding


def platform_of(mesh: AnyMesh) -> str:
    return mesh.abstract_mesh.abstract_device.platform  # type: ignore[union-attr]


def targeting(mesh: AnyMesh) -> AbstractContextManager[Any]:
    """In this context, kernels are chosen for the mesh's kind of device."""
    if isinstance(mesh, AbstractMesh):
        return jax.sharding.use_abstract_mesh(mesh)
    return jax.default_device(mesh.local_devices[0])


def processes_of(mesh: AnyMesh) -> tuple[int, ...]:
    """List the mesh's processes in the order of their devices."""
    return tuple(dict.fromkeys(d.process_index for d in mesh.devices.flat)) if isinstance(mesh, Mesh) else ()


def shards_span_processes(mesh: AnyMesh) -> bool:
    return isinstance(mesh, Mesh) and any(len({d.process_index for d in shards}) > 1 for shards in mesh.devices)


def on_each_device(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Apply `jax.shard_map`, with empty arrays made again inside it: XLA in JAX 0.11 crashes when one is passed in."""

    def mapped(*args: Any) -> Any:
        def inside(*local: Any) -> Any:
            return function(*jax.tree.map(lambda a, x: x if a.size else jnp.zeros(a.shape, a.dtype), args, local))

        return jax.shard_map(inside, **options)(*jax.tree.map(lambda a: a if a.size else None, args))

    return mapped
