"""Where the state lives on a mesh, and its whole form, which is the same for every mesh."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jsparse.chunks.layout import Selection
from jsparse.models.gpt import GPT
from jsparse.names import named_leaves
from jsparse.optim.adam import ChunkedAdamState, count_slices
from jsparse.parallel.mesh import MODEL, AnyMesh
from jsparse.parallel.split import Split
from jsparse.training.plan import SparsePlan
from jsparse.training.state import POOL, Storage, TrainState, Weights

Convert = Callable[[Array], Array]


def device_bytes(arrays: Any) -> int:
    """What one device holds of `arrays`, which may be abstract and must have shardings."""
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in jax.tree.leaves(arrays))


class Placement:
    """Converts between a whole state and the state that the step runs on.

    The whole form has no rounded copies. Its compact state holds the active chunks in the order of their ids.
    """

    def __init__(
        self, model: GPT, storage: Storage, splits: Mapping[str, Split], plan: SparsePlan | None, mesh: AnyMesh
    ) -> None:
        self.mesh, self.splits, self.shards, self.dtype = mesh, splits, mesh.shape[MODEL], model.dtype
        self.storage, self.plan, self.compact = storage, plan, plan is not None and plan.compact
        self.shapes = dict(sorted(named_leaves(nnx.state(model)).items()))

    def specs(self) -> TrainState:
        """The `PartitionSpec` of every leaf."""
        params = {n: P(*[None] * self.splits[n].dim, MODEL) if n in self.splits else P() for n in self.shapes}
        return self._specs(params, P() if self.plan is None else P(MODEL))

    def whole_specs(self) -> TrainState:
        """The same for the whole form. A parameter stays split wherever the shards divide it."""
        even = {name: sum(split.parts) % self.shards == 0 for name, split in self.splits.items()}
        params = {name: spec if even.get(name) else P() for name, spec in self.specs().params.items()}
        return self._specs(params, P())._replace(rounded={})

    def shardings(self, specs: Any) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def placed(self, shapes: TrainState, specs: TrainState) -> TrainState:
        """An abstract state with its shardings."""
        return jax.tree.map(
            lambda s, where: jax.ShapeDtypeStruct(s.shape, s.dtype, sharding=where), shapes, self.shardings(specs)
        )

    def cut(self, name: str, whole: Any) -> Any:
        """A parameter in its sharded form. A NumPy array stays on the host."""
        return self.splits[name].to_sharded(whole, self.shards) if name in self.splits else whole

    def send(self, weights: Mapping[str, Any], dtypes: Mapping[str, np.dtype] | None) -> Weights:
        """Cut and cast each of `weights` on the host and send it to its devices, before the next is read."""
        shardings, sent = self.shardings(self.specs().params), {}
        for name in weights:
            array = self.cut(name, np.asarray(weights[name], None if dtypes is None else dtypes[name]))
            sent[name] = jax.block_until_ready(
                jax.make_array_from_callback(array.shape, shardings[name], array.__getitem__)
            )
        return sent

    def to_sharded(self, whole: TrainState, sent: Weights | None = None) -> TrainState:
        """`sent` are weights from `send`, which replace those of `whole`."""
        state = self._convert(whole, Split.to_sharded, self._movers(whole.rested)[0])
        params = state.params | (sent or {})
        return state._replace(params=params, rounded={n: params[n].astype(self.dtype) for n in self.storage.rounded})

    def to_whole(self, state: TrainState) -> TrainState:
        return self._convert(state, Split.to_whole, self._movers(state.rested)[1])

    def _specs(self, params: dict[str, Any], by_chunk: Any) -> TrainState:
        same: Any = P()
        moments = {name: params[name] for name in self.storage.with_moments} | (
            {POOL: by_chunk} if self.compact else {}
        )
        rounded, adam = {n: params[n] for n in self.storage.rounded}, ChunkedAdamState(same, by_chunk, moments, moments)
        return TrainState(same, same, params, rounded, adam, same, same, by_chunk if self.compact else same)

    def _convert(self, state: TrainState, convert: Any, move: Convert) -> TrainState:
        def leaf(name: str, array: Array) -> Array:
            if name == POOL:
                return move(array)
            return convert(self.splits[name], array, self.shards) if name in self.splits else array

        params, mu, nu = ({n: leaf(n, a) for n, a in tree.items()} for tree in (state.params, *state.adam[2:]))
        adam = ChunkedAdamState(state.adam.count, move(state.adam.chunk_counts), mu, nu)
        master = move(state.master) if self.compact else state.master
        return state._replace(params=params, rounded={}, adam=adam, master=master)

    def _movers(self, rested: Array) -> tuple[Convert, Convert]:
        """To the shards and back, for what goes by chunk: Adam's step counts, and compact state's pools."""
        if (plan := self.plan) is None or self.shards == 1:
            return (lambda x: x), (lambda x: x)
        places, length = self._places_of_lines(plan, rested == 0) if self.compact else self._places_of_counts(plan)
        return (
            lambda x: jnp.take(x, places, axis=0, mode="fill", fill_value=0),
            # Where several shards hold the same place, they hold the same values.
            lambda x: jnp.zeros_like(x, shape=(length, *x.shape[1:])).at[places].set(x, mode="drop"),
        )

    def _places_of_counts(self, plan: SparsePlan) -> tuple[Any, int]:
        """For the shards' step counts, end to end: where each lies among the whole model's; and how many those are."""
        layout, shard = plan.layout, plan.shard
        layer_of = {name: i for i, layer in enumerate(layout.layers) for name in layer.names}
        places = []
        for name, where in count_slices(self.shapes, layout.chunk_size, layout.names).items():
            i = layer_of[name]
            places.append(where.start + shard.ids[:, slice(*shard.local.offsets[i : i + 2])] - layout.offsets[i])
        return np.hstack(places).ravel(), where.stop

    def _places_of_lines(self, plan: SparsePlan, active: Array) -> tuple[Any, int]:
        """The same for the lines of the shards' pools. One that no chunk owns points past the end."""
        whole, capacity = Selection.from_mask(plan.layout, active, plan.whole_capacity), plan.capacity(0)
        assert capacity is not None

        def of_shard(index: Array) -> Array:
            lines = plan.shard.unsharded(plan.shard.selection(active, capacity, index).lines(), index)
            return jnp.where(lines.owned, whole.starts[lines.chunk] + lines.column, whole.capacity)

        return jax.vmap(of_shard)(jnp.arange(self.shards)).ravel(), whole.capacity
