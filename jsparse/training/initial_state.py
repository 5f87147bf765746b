"""The state before the first step, made in place on the mesh."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jsparse.layers.lora import draw_adapters
from jsparse.tasks.task import Initializer
from jsparse.training.host_copies import COPY_THREADS
from jsparse.training.placement import Placement
from jsparse.training.quantized import HOST_DTYPE, QuantizedWeights
from jsparse.training.state import TrainState, Weights


class InitialState:
    def __init__(self, placement: Placement, quantized: QuantizedWeights) -> None:
        self.placement, self.quantized = placement, quantized
        self.method, self.model_info = placement.method, placement.model_info
        self._programs: dict[Any, Any] = {}

    def create(self, seed: int, weights: Mapping[str, Any], placed: Callable[[int], None]) -> TrainState:
        """`weights` replace the model's own, or random ones. `placed` hears how many parameters are on the devices."""
        task, dtypes, word = self.method.objective.task, self.method.storage.dtypes, np.uint32(seed % 2**32)
        placement, narrow = self.placement, self.quantized.names
        params: Weights = {}
        host_copies: dict[str, np.ndarray] = {}
        copying: collections.deque[tuple[str, Future[np.ndarray]]] = collections.deque()

        def rest(name: str, held: Callable[[], Any]) -> None:
            """Threads make the originals, since first writes to memory take most of the time."""
            copying.append((name, threads.submit(lambda: self.quantized.original(held()))))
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
            for given in (task.weights, draw_adapters(self.model_info.shapes, int(word)), weights):
                for name in given:
                    held = placement.read(given, name)
                    if name in narrow:
                        rest(name, functools.partial(np.asarray, held))
                    else:
                        params[name] = placement.send(name, held, dtypes[name])
                        placed(len(params))
                finish(0)
            missing = dtypes.keys() - params.keys()
            for draw in (draw for draw in (self._draws if missing else ()) if missing.intersection(draw.names)):
                for name, leaf in zip(draw.names, self._program(draw)(word, np.int32(draw.index)), strict=True):
                    if name in missing and name in narrow:
                        rest(name, functools.partial(fetched, name, leaf))
                    elif name in missing:
                        params[name] = leaf
                placed(len(params))
            finish(0)
        return self.quantized.attached(self._state(word, params), host_copies, first=True)

    @functools.cached_property
    def unsharded_shapes(self) -> TrainState:
        dtypes = self.method.storage.dtypes
        params = {name: jax.ShapeDtypeStruct(leaf.shape, dtypes[name]) for name, leaf in self.model_info.shapes.items()}
        return jax.eval_shape(self._unsharded, 0, params)

    @functools.cached_property
    def shapes(self) -> TrainState:
        return jax.eval_shape(self.placement.to_sharded, self.unsharded_shapes)

    @functools.cached_property
    def _draws(self) -> list[Initializer]:
        return list(self.method.objective.task.initializers(self.model_info.model))

    @functools.cached_property
    def _state(self) -> Any:
        placement = self.placement

        def state(seed: Array, params: Weights) -> TrainState:
            unsharded = {name: placement.unshard(name, leaf) for name, leaf in params.items()}
            return placement.to_sharded(self._unsharded(seed, unsharded), params)

        return jax.jit(state, out_shardings=placement.shardings(placement.specs(self.shapes)), donate_argnums=1)

    def _unsharded(self, seed: Any, params: Weights) -> TrainState:
        key, empty = jax.random.key_data(_keys(seed)[1]), jnp.zeros(0, jnp.float32)
        return self.method.init(TrainState(jnp.int32(0), key, params, {}, None, empty, jnp.zeros(0, jnp.int32), empty))

    def _program(self, draw: Initializer) -> Any:
        placement, dtypes = self.placement, self.method.storage.dtypes | dict.fromkeys(self.quantized.names, HOST_DTYPE)

        def sharded(seed: Array, index: Array) -> Sequence[Array]:
            drawn = zip(draw.names, draw.function(_keys(seed)[0], index), strict=True)
            return [placement.shard(name, leaf.astype(dtypes[name])) for name, leaf in drawn]

        if draw.function not in self._programs:
            shardings = placement.shardings([placement.param_specs[name] for name in draw.names])
            self._programs[draw.function] = jax.jit(sharded, out_shardings=shardings)
        return self._programs[draw.function]


def _keys(seed: Any) -> Array:
    """For the parameters, and for the run."""
    return jax.random.split(jax.random.key(seed))
