"""The state before the first step, made in place on the mesh."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.tasks.task import Initializer
from jsparse.training.methods.base import Method
from jsparse.training.placement import Placement
from jsparse.training.quantized import COPY_THREADS, HOST_DTYPE, QuantizedWeights
from jsparse.training.state import TrainState, Weights


class InitialState:
    def __init__(self, method: Method, placement: Placement, quantized: QuantizedWeights) -> None:
        self.method, self.model_info, self.placement, self.quantized = method, method.model_info, placement, quantized
        self._programs: dict[Any, Any] = {}

    def create(self, seed: int, weights: Mapping[str, Any], placed: Callable[[int], None]) -> TrainState:
        """`weights` replace the model's own, or random ones. `placed` hears how many parameters are on the devices."""
        placement, dtypes, word = self.placement, self.method.storage.dtypes, np.uint32(seed % 2**32)
        params: Weights = {}
        host_copies: dict[str, np.ndarray] = {}
        copying: collections.deque[tuple[str, Future[np.ndarray]]] = collections.deque()

        def quantize(name: str, values: Callable[[], Any]) -> None:
            """Threads make the host copies, since first writes to memory take most of the time."""
            copying.append((name, threads.submit(lambda: self.quantized.host_copy(values()))))
            finish(COPY_THREADS)

        def finish(left: int) -> None:
            while len(copying) > left:
                name, copy = copying.popleft()
                host_copies[name] = copy.result()
                params.update(self.quantized.working_copy(name, host_copies[name]))
            placed(len(params))

        def fetched(name: str, leaf: Array) -> Any:
            return placement.unshard(name, placement.host_rows.fetched(leaf))

        with ThreadPoolExecutor(COPY_THREADS, "jsparse-load") as threads:
            for given in (self.method.objective.task.weights, self.method.initial_weights(int(word)), weights):
                for name in given:
                    held = placement.read(given, name)
                    if name in self.quantized.names:
                        quantize(name, functools.partial(np.asarray, held))
                    else:
                        params[name] = placement.send(name, held, dtypes[name])
                        placed(len(params))
                finish(0)
            for name, leaf in self._random(word, dtypes.keys() - params.keys()):
                if name in self.quantized.names:
                    quantize(name, functools.partial(fetched, name, leaf))
                else:
                    params[name] = leaf
                    placed(len(params))
            finish(0)
        return self.quantized.attached(self._state(word, params), host_copies, first=True)

    def _random(self, seed: np.uint32, missing: set[str]) -> Iterator[tuple[str, Array]]:
        """Initialise the `missing` parameters on the mesh, a block at a time."""
        for initializer in self._initializers if missing else ():
            if missing.intersection(initializer.names):
                leaves = self._program(initializer)(seed, np.int32(initializer.index))
                yield from (pair for pair in zip(initializer.names, leaves, strict=True) if pair[0] in missing)

    @functools.cached_property
    def unsharded_shapes(self) -> TrainState:
        dtypes = self.method.storage.dtypes
        params = {name: jax.ShapeDtypeStruct(leaf.shape, dtypes[name]) for name, leaf in self.model_info.shapes.items()}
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
        placement, names, function = self.placement, initializer.names, initializer.function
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
