"""Where the state lives on a mesh, and its unsharded form, which is the same for every mesh."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jsparse.io.tensors import Tensors
from jsparse.layers.stacks import is_on_host
from jsparse.parallel.mesh import ON_HOST, AnyMesh, processes_of, shardings_on
from jsparse.training.model_info import ModelInfo
from jsparse.training.offload import Offload
from jsparse.training.state import Storage, TrainState, Weights

_USABLE_MEMORY = 0.85  # Of a device; the rest is left for fragmentation.


def held_bytes(arrays: Any) -> int:
    """Count one device's part of `arrays`, which may be abstract and must have shardings, offloaded or not."""
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in jax.tree.leaves(arrays))


def device_bytes(arrays: Any) -> int:
    """Count only those that are in the device's own memory."""
    return held_bytes([array for array in jax.tree.leaves(arrays) if not is_on_host(array)])


def has_room(device: Any, arrays: Any) -> bool:
    """Whether `device` can hold its part of `arrays` beside the most that it has held so far."""
    memory = device.memory_stats() or {}
    room = _USABLE_MEMORY * (memory.get("bytes_limit") or math.inf) - memory.get("peak_bytes_in_use", 0)
    return device_bytes(arrays) <= room


class HostRows:
    """Under FSDP, `processes` hold equal runs of a matrix's rows on their hosts. With none, this one holds all."""

    def __init__(self, processes: tuple[int, ...] = ()) -> None:
        self._processes, self.parts = processes, max(len(processes), 1)

    def own(self, rows: int) -> slice:
        place, each = self._processes.index(jax.process_index()), rows // self.parts
        return slice(place * each, (place + 1) * each)

    def sent(self, own: np.ndarray, sharding: Any) -> jax.Array:
        """Put the whole matrix on the devices. Every process gives its `own` rows."""
        if self.parts == 1:
            return jax.make_array_from_callback(own.shape, sharding, own.__getitem__)
        return jax.make_array_from_process_local_data(sharding, own, (len(own) * self.parts, *own.shape[1:]))

    def fetched(self, whole: Any) -> np.ndarray:
        if self.parts == 1:
            return np.asarray(whole)
        shards = sorted(whole.addressable_shards, key=lambda shard: shard.index[0].start)
        return np.concatenate([shard.data for shard in shards])

    def to_store(self, own: np.ndarray) -> Any:
        """Return the whole matrix, for a checkpoint to which every process writes its `own` rows."""
        return own if self.parts == 1 else self.sent(own, self.on_hosts)

    @functools.cached_property
    def on_hosts(self) -> NamedSharding | None:
        """A sharding over one CPU device of each process."""
        if self.parts == 1:
            return None
        return NamedSharding(
            Mesh([jax.local_devices(index, "cpu")[0] for index in self._processes], "hosts"), P("hosts")
        )


class Placement:
    """Converts between the unsharded state, which has no copies in the compute type, and the one that steps run on."""

    def __init__(
        self,
        mesh: AnyMesh,
        model_info: ModelInfo,
        storage: Storage,
        state_splits: Callable[[TrainState], Mapping[str, Any]],
        offload: Offload,
    ) -> None:
        self.mesh, self.model_info, self.storage, self._state_splits = mesh, model_info, storage, state_splits
        self.axis, self.offload = model_info.axis, offload
        # With tensor parallelism a process's rows of q, k and v would lie apart.
        self.host_rows = HostRows(processes_of(mesh) if self.model_info.fsdp_weights and self.axis.size == 1 else ())

    def specs(self, state: TrainState) -> TrainState:
        """Return the `PartitionSpec` of every leaf, or `ON_HOST`."""
        return self._offloaded(self._map(lambda name, _, split: self._spec(split, name), state))

    def unsharded_specs(self, state: TrainState) -> TrainState:
        """Do the same for the unsharded form. A leaf stays spread over the shards wherever they divide it."""

        def spec(name: str | None, leaf: Any, split: Any) -> P:
            spread = split if split and split.divides(self.axis.size) else None
            return self._spec(spread, name, len(leaf) if name else 0)

        return self._offloaded(self._map(spec, state))

    @property
    def weight_specs(self) -> dict[str, Any]:
        """The `specs` of a state's weights."""
        return self.param_specs | dict.fromkeys(self.offload.matrices, ON_HOST)

    @property
    def param_specs(self) -> dict[str, P]:
        """How the devices share each parameter, also while an offloaded one passes through."""
        return {name: self._spec(self.model_info.splits.get(name), name) for name in self.model_info.shapes}

    def shardings(self, specs: Any) -> Any:
        return shardings_on(self.mesh, specs)

    def put(self, params: Weights, name: str, array: jax.Array) -> None:
        """Add one block's parameter, which is on the devices, to `params`."""
        stacks = self.model_info.stacks
        stacks.put(params, name, array, on_host=stacks.stack_of(name) in self.offload.matrices)

    def placed(self, shapes: Any, specs: Any) -> Any:
        """Give abstract arrays their shardings."""
        return jax.tree.map(
            lambda s, where: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=where), shapes, self.shardings(specs)
        )

    def shard(self, name: str, unsharded: Any) -> Any:
        """Bring a parameter into its sharded form. A NumPy array stays on the host."""
        split = self.model_info.splits.get(name)
        return unsharded if split is None else split.to_sharded(unsharded, self.axis.size)

    def unshard(self, name: str, sharded: Any) -> Any:
        split = self.model_info.splits.get(name)
        return sharded if split is None else split.to_unsharded(sharded, self.axis.size)

    def read(self, weights: Mapping[str, Any], name: str) -> Any:
        """Read what this process holds of an unsharded parameter. `Tensors` read no more than that where they can."""
        if name not in self.model_info.fsdp_weights or self.host_rows.parts == 1:
            return weights[name]
        rows = self.host_rows.own(self.model_info.shapes[name].shape[0])
        return weights.rows(name, rows) if isinstance(weights, Tensors) else weights[name][rows]

    def send(self, name: str, held: Any, dtype: np.dtype | None = None) -> jax.Array:
        """Cut and cast on the host what `read` gave, and wait until it is on the devices."""
        rows = self.host_rows if name in self.model_info.fsdp_weights else HostRows()
        sharding = self.shardings(self._spec(self.model_info.splits.get(name), name))
        return jax.block_until_ready(rows.sent(self.shard(name, np.asarray(held, dtype)), sharding))

    def to_sharded(self, unsharded: TrainState, params: Weights | None = None) -> TrainState:
        """`params` are those of `unsharded`, if they are at hand in their sharded form."""
        state = self._map(lambda _, x, split: split.to_sharded(x, self.axis.size) if split else x, unsharded)
        params, dtype = params or state.params, self.model_info.roles.compute_dtype
        return state._replace(params=params, compute_params={n: params[n].astype(dtype) for n in self.storage.copied})

    def to_unsharded(self, state: TrainState) -> TrainState:
        state = state._replace(compute_params={})
        return self._map(lambda _, x, split: split.to_unsharded(x, self.axis.size) if split else x, state)

    def _offloaded(self, specs: TrainState) -> TrainState:
        return jax.tree.map_with_path(lambda path, spec: ON_HOST if self.offload.holds(path) else spec, specs)

    def _spec(self, split: Any, name: str | None, rows: int = 0) -> P:
        """FSDP shares out each shard's rows. If the unsharded `rows` are given, it does so only where it can."""
        axes: list[tuple[Any, ...]] = [] if split is None else [*[()] * split.dim, (self.axis.name,)]
        first, replicas = axes[0] if axes else (), self.model_info.replicas
        if name in self.model_info.fsdp_weights and rows % (replicas.size * (self.axis.size if first else 1)) == 0:
            axes[:1] = [(*first, replicas.name)]
        return P(*(tuple(filter(None, names)) or None for names in axes))

    def _map(self, function: Callable[[Any, Any, Any], Any], state: TrainState) -> TrainState:
        """Apply `function(name, leaf, split)`, with `None` for both where a leaf cannot be cut.

        An optimizer keeps its state for a parameter under that parameter's name.
        """
        of_method = self._state_splits(state)

        def mapped(path: Any, leaf: Any) -> Any:
            field, name = (jax.tree_util.keystr((key,), simple=True) for key in (path[0], path[-1]))
            split = (self.model_info.splits if field in ("params", "compute_params") else of_method).get(name)
            return function(name, leaf, split) if leaf.size and leaf.ndim else function(None, leaf, None)

        return jax.tree.map_with_path(mapped, state)
