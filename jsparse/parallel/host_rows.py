"""The rows of a matrix that one process holds on its host, where several divide the weights."""

import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


class HostRows:
    """`processes` hold equal runs of the rows, in that order. With none, this one holds all."""

    def __init__(self, processes: tuple[int, ...] = ()) -> None:
        self._processes, self.parts = processes, max(len(processes), 1)

    def own(self, rows: int) -> slice:
        place, each = self._processes.index(jax.process_index()), rows // self.parts
        return slice(place * each, (place + 1) * each)

    def sent(self, own: np.ndarray, sharding: Any) -> jax.Array:
        """The whole matrix on the devices, to which every process gives its `own` rows."""
        if self.parts == 1:
            return jax.make_array_from_callback(own.shape, sharding, own.__getitem__)
        return jax.make_array_from_process_local_data(sharding, own, (len(own) * self.parts, *own.shape[1:]))

    def fetched(self, whole: Any) -> np.ndarray:
        if self.parts == 1:
            return np.asarray(whole)
        shards = sorted(whole.addressable_shards, key=lambda shard: shard.index[0].start)
        return np.concatenate([shard.data for shard in shards])

    def to_store(self, own: np.ndarray) -> Any:
        """The whole matrix, for a checkpoint to which every process writes its `own` rows."""
        return own if self.parts == 1 else self.sent(own, self.on_hosts)

    @functools.cached_property
    def on_hosts(self) -> NamedSharding | None:
        """Over one CPU device of each process."""
        if self.parts == 1:
            return None
        return NamedSharding(
            Mesh([jax.local_devices(index, "cpu")[0] for index in self._processes], "hosts"), P("hosts")
        )
