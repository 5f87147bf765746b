"""The state before the first step, made in place on the mesh."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.io.tensors import Tensors, read_ahead
from jsparse.tasks.task import Initializer
from jsparse.training.methods.base import Method
from jsparse.training.placement import Placement
from jsparse.training.quantized import HOST_DTYPE, QuantizedWeights
from jsparse.training.state import TrainState, Weights


class InitialState:
    def __init__(self, method: Method, placement: Placement, quantized: QuantizedWeights) -> None:
        self.method, self.model_info, self.placement, self.quantized = method, method.model_info, placement, quantized
        self._programs: dict[Any, Any] = {}

    def create(self, seed: int, weights: Mapping[str, Any], placed: Callable[[float], None]) -> TrainState:
        """`weights` replace the model's own, or random ones. `placed` hears the share that is on the devices."""
        placement, stacks, word = self.placement, self.model_info.stacks, np.uint32(seed % 2**32)
        dtypes = stacks.for_each_block(self.method.storage.dtypes)
        params: Weights = {}
        host_copies: dict[str, np.ndarray] = {}
        missing = set(dtypes)

        def for_sending(name: str, held: Any) -> np.ndarray:
            return self.quantized.host_copy(held) if name in self.quantized.scales else np.asarray(held, dtypes[name])

        def add(name: str, array: Any) -> None:
            if name in self.quantized.scales:
                host_copies[name] = array
            made = self.quantized.working_copy(name, array) if name in host_copies else {name: array}
            for each, leaf in made.items():
                placement.put(params, each, leaf)
            missing.difference_update(made)
            placed(1 - len(missing) / len(dtypes))

        sources = self.method.objective.task.weights, self.method.initial_weights(int(word)), weights
        given = {name: source for source in sources for name in source}
        shapes = {name: self.model_info.shapes[stacks.stack_of(name)].shape for name in given}
        for name, held in read_ahead(Tensors(shapes, lambda n: for_sending(n, placement.read(given[n], n)))):
            add(name, held if name in self.quantized.scales else placement.send(name, held))
        for name, leaf in self._random(word, set(missing)):
            if name in self.quantized.scales:
                add(name, self.quantized.host_copy(placement.unshard(name, placement.host_rows.fetched(leaf))))
            else:
                add(name, leaf)
        return self.quantized.attached(self._state(word, params), host_copies, first=True)

    def _random(self, seed: np.uint32, missing: set[str]) -> Iterator[tuple[str, Array]]:
        """Initialise the `missing` parameters on the mesh, a block at a time."""
        for initializer in self._initializers if missing else ():
            if missing.intersection(initializer.names):
                leaves = self._program(initializer)(seed, np.int32(initializer.index))
                yield from (pair for pair in zip(initializer.names, leaves, strict=True) if pair[0] in missing)

    @functools.cached_property
    def unsharded_shapes(self) -> TrainState:
        info, dtypes = self.model_info, self.method.storage.dtypes
        params = {n: jax.ShapeDtypeStruct(info.stacks.shape(n, w.shape), dtypes[n]) for n, w in info.shapes.items()}
        return jax.eval_shape(self._unsharded, 0, params)

    @functools.cached_property
    def shapes(self) -> TrainState:
        return jax.eval_shape(self.placement.to_sharded, self.unsharded_shapes)

    @functools.cached_property
    def _initializers(self) -> list[Initializer]:
        return list(self.method.objective.task.initializers(self.model_info.model))

    @functools.cached_property
    def _state(self) -> Any:
        placement = self.placement

        def state(seed: Array, params: Weights) -> TrainState:
            unsharded = {name: placement.unshard(name, leaf) for name, leaf in params.items()}
            return placement.to_sharded(self._unsharded(seed, unsharded), params)

        return jax.jit(state, out_shardings=placement.shardings(placement.specs(self.shapes)), donate_argnums=1)

    def _unsharded(self, seed: Any, params: Weights) -> TrainState:
        return self.method.init(TrainState(jnp.int32(0), jax.random.key_data(_keys(seed)[1]), params, {}))

    def _program(self, initializer: Initializer) -> Any:
        placement, function = self.placement, initializer.function
        names = list(map(self.model_info.stacks.stack_of, initializer.names))
        dtypes = self.method.storage.dtypes | dict.fromkeys(self.quantized.names, HOST_DTYPE)

        def sharded(seed: Array, index: Array) -> Sequence[Array]:
            leaves = zip(names, function(_keys(seed)[0], index), strict=True)
            return [placement.shard(name, leaf.astype(dtypes[name])) for name, leaf in leaves]

        if function not in self._programs:
            shardings = placement.shardings([placement.param_specs[name] for name in names])
            self._programs[function] = jax.jit(sharded, out_shardings=shardings)
        return self._programs[function]


def _keys(seed: Any) -> Array:
    """Return a key for the parameters, and one for the run."""
    return jax.random.split(jax.random.key(seed))
