"""Where the state lives on a mesh, and its whole form, which is the same for every mesh."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jsparse.layers.linear import ChunkLinear
from jsparse.layouts.names import named_leaves
from jsparse.models.gpt import GPT
from jsparse.optim.adam import ChunkedAdamState, count_slices
from jsparse.parallel.mesh import MODEL, AnyMesh
from jsparse.parallel.split import Split
from jsparse.training.plan import SparsePlan
from jsparse.training.step import TrainState


def model_splits(model: GPT) -> dict[str, Split]:
    """How each parameter is cut. Those that are not named are the same on all shards."""
    splits = {}
    for path, module in nnx.iter_modules(model):
        for name, split in getattr(module, "splits", dict)().items():
            if getattr(module, name) is not None:
                splits[".".join(map(str, (*path, name)))] = split
    return splits


class Placement:
    """Converts between a whole state, which has no rounded copies, and the state that the step runs on."""

    def __init__(self, model: GPT, splits: Mapping[str, Split], plan: SparsePlan | None, mesh: AnyMesh) -> None:
        self.mesh, self.splits, self.shards, self.dtype = mesh, splits, mesh.shape[MODEL], model.dtype
        self.shapes = dict(sorted(named_leaves(nnx.state(model)).items()))
        self.rounded_names = [] if model.dtype == np.float32 else _product_operands(model)
        self._count_places = np.zeros(0, np.int32) if plan is None else self._places_of_counts(plan)

    def specs(self) -> TrainState:
        """The `PartitionSpec` of every leaf."""
        params: Any = {n: P(*[None] * self.splits[n].dim, MODEL) if n in self.splits else P() for n in self.shapes}
        counts = P(MODEL) if self._count_places.size else P()
        adam = ChunkedAdamState(P(), counts, params, params)  # type: ignore[arg-type]
        return TrainState(P(), P(), params, {name: params[name] for name in self.rounded_names}, adam, P())  # type: ignore[arg-type]

    def whole_specs(self) -> TrainState:
        """The same for the whole form. A leaf stays split wherever the shards divide it."""
        specs = self.specs()
        even = {name: sum(split.parts) % self.shards == 0 for name, split in self.splits.items()}
        params = {name: spec if even.get(name) else P() for name, spec in specs.params.items()}
        return specs._replace(params=params, rounded={}, adam=ChunkedAdamState(P(), P(), params, params))  # type: ignore[arg-type]

    def shardings(self, specs: Any) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), specs)

    def to_sharded(self, whole: TrainState) -> TrainState:
        state = self._convert(whole, Split.to_sharded, self._count_places)
        return state._replace(rounded={name: state.params[name].astype(self.dtype) for name in self.rounded_names})

    def to_whole(self, state: TrainState) -> TrainState:
        return self._convert(state, Split.to_whole, np.unique(self._count_places, return_index=True)[1])

    def _convert(self, state: TrainState, convert: Any, count_places: np.ndarray) -> TrainState:
        params, mu, nu = (
            {n: convert(self.splits[n], leaf, self.shards) if n in self.splits else leaf for n, leaf in tree.items()}
            for tree in (state.params, state.adam.mu, state.adam.nu)
        )
        adam = ChunkedAdamState(state.adam.count, state.adam.chunk_counts[count_places], mu, nu)
        return state._replace(params=params, rounded={}, adam=adam)

    def _places_of_counts(self, plan: SparsePlan) -> np.ndarray:
        """For the shards' step counts, end to end: where each lies among the whole model's."""
        layout, shard = plan.layout, plan.shard
        layer_of = {name: i for i, layer in enumerate(layout.layers) for name in layer.names}
        places = []
        for name, where in count_slices(self.shapes, layout.chunk_size, layout.names).items():
            i = layer_of[name]
            places.append(where.start + shard.ids[:, slice(*shard.local.offsets[i : i + 2])] - layout.offsets[i])
        return np.hstack(places).ravel()


def _product_operands(model: GPT) -> list[str]:
    """The blocks' linear layers and the head. An embedding's gradient is a long sum, so it stays in float32."""
    names = [
        ".".join(map(str, (*path, name)))
        for path, module in nnx.iter_modules(model)
        if isinstance(module, ChunkLinear)
        for name in named_leaves(nnx.state(module))
    ]
    return names if model.config.weight_tying else [*names, "lm_head.weight"]
