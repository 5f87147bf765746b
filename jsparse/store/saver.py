"""Moving the training state between the devices and a checkpoint, without holding up the loop."""

import functools
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jsparse.io.adapters import NO_TENSORS, only
from jsparse.io.tensors import Tensors, resized
from jsparse.layers.stacks import is_on_host, to_numpy
from jsparse.names import named_leaves, replace_leaves
from jsparse.parallel import hosts
from jsparse.parallel.mesh import on_device
from jsparse.store.checkpoints import Checkpoints
from jsparse.training.fetching import fetch_between_steps
from jsparse.training.placement import has_room
from jsparse.training.quantized import COPY_THREADS, HOST_DTYPE
from jsparse.training.state import TrainState, Weights
from jsparse.training.trainer import Trainer

Kept = Callable[[list[int]], Collection[int]]
Arrays = dict[str, Any]

_LARGE_BYTES = 2**26


class Saver:
    """A save copies the state on the device; a thread then moves the copy to the host and writes it.

    Where the devices have no room for a copy, the loop waits for the transfer instead. Frozen weights make it only
    once. `extras` are NumPy arrays that are stored beside the state. One save runs at a time.

    A matrix that is quantised on the device is stored from its unquantised copy on the host. Frozen weights that
    are among the tensors `in_base` are not stored, and are read from there again.
    """

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, in_base: Tensors = NO_TENSORS) -> None:
        self.checkpoints, self._quantized, placement = checkpoints, trainer.quantized, trainer.placement
        shapes, placed = map(self._quantized.detached, (trainer.abstract_unsharded_state, trainer.placed_state))
        self._device = trainer.mesh.local_devices[0]
        self._shapes = placement.placed(shapes, placement.unsharded_specs(shapes))
        unsharded = _shardings(self._shapes)
        copy = jax.jit(lambda state: jax.tree.map(jnp.copy, placement.to_unsharded(state)), out_shardings=unsharded)
        self._copy = None if trainer.execution.offloads else copy.lower(placed).compile()
        self._to_unsharded = _in_place(placement.to_unsharded, placed, self._shapes)
        self._to_sharded = _in_place(placement.to_sharded, self._shapes, placed)
        self._thread = ThreadPoolExecutor(1, "jsparse-save")
        self._copiers = ThreadPoolExecutor(COPY_THREADS, "jsparse-transfer")
        self._pending: Future[None] | None = None
        self._stacks, frozen = trainer.model_info.stacks, _frozen(trainer)
        self._frozen = {f"params.{name}" for name in frozen - trainer.model_info.variables}
        self._on_host: dict[str, Any] = {}
        self.in_base = only(in_base, frozen.intersection(in_base))
        self._left_out = {f"params.{name}": name for name in self.in_base}
        self.waited = 0.0
        """Seconds for which `save` has held up its caller."""
        self.ended = 0.0
        """The `time.perf_counter` at which the latest checkpoint was complete."""
        self._last_arrays: Future[dict[str, Any]] = Future()

    def restore(self, step: int, extras: Mapping[str, np.ndarray]) -> tuple[TrainState, dict[str, np.ndarray]]:
        """Return the state on this trainer's mesh, whichever mesh saved it, and the arrays shaped like `extras`."""
        quantized, stacks, held = self._quantized, self._stacks, self._stacks.for_each_block(_stored(self._shapes))
        # The scales are optional, since a run may be quantised only from this resume on.
        scales = {name: f"params.{scale}" for name, scale in quantized.scales.items()}
        wanted = held | dict(extras)
        offloaded = {name for name, like in held.items() if is_on_host(like)}
        for name in filter(stacks.holds, held):  # They come by way of the host, so that no stack is held twice.
            held[name] = held[name].update(shape=held[name].shape[1:], sharding=on_device(held[name].sharding))
            wanted[name] = jax.ShapeDtypeStruct(held[name].shape, held[name].dtype)
        for name in scales:
            shape = quantized.model_info.shapes[stacks.stack_of(name)].shape
            wanted[f"params.{name}"] = jax.ShapeDtypeStruct(shape, HOST_DTYPE, sharding=quantized.rows.on_hosts)
        arrays = self.checkpoints.read(step, self._without_base(wanted), optional=scales.values())
        host_copies, copies, placed = {}, Weights(), Weights()
        for name in scales:
            if name in self.in_base:
                host_copies[name] = quantized.host_copy(quantized.placement.read(self.in_base, name))
            else:
                host_copies[name] = quantized.host_copy(quantized.rows.fetched(arrays.pop(f"params.{name}")))
            made = quantized.working_copy(name, host_copies[name], arrays.get(scales[name]))
            scale = quantized.placement.unshard(quantized.scales[name], made[quantized.scales[name]])
            arrays[scales[name]] = jax.device_put(scale, held[scales[name]].sharding)
            quantized.placement.put(copies, name, made[name])
        for name, like in held.items():
            own = self._left_out.get(name)
            array: Any = arrays.pop(name) if own is None else resized(self.in_base[own], like.shape[0])
            array = array if isinstance(array, jax.Array) or not like.size else _placed(array, like)
            stacks.put(placed, name, array, on_host=name in offloaded)
        leaves = {name: _as_held(placed[_stored_name(name)], like) for name, like in named_leaves(self._shapes).items()}
        state = self._to_sharded(replace_leaves(self._shapes, leaves))
        state = quantized.attached(state._replace(params=state.params | copies), host_copies, first=False)
        return state, {name: arrays[name] for name in extras}

    def save(
        self, step: int, state: TrainState, extras: Mapping[str, np.ndarray], kept: Kept, *, last: bool = False
    ) -> TrainState:
        """Start a save, after which the checkpoints `kept(steps)` stay. Go on with the state that is returned.

        No step follows the `last` save, so it takes all the bandwidth, and keeps its arrays for `last_arrays`.
        """
        began = time.perf_counter()
        self.wait()
        write = functools.partial(self._write, step, kept, self._quantized.for_checkpoint(state), last=last)
        saved = self._start(self._quantized.detached(state), extras, write)
        self._quantized.hold(state.host_copies, self._pending)
        self.waited += time.perf_counter() - began
        return self._quantized.rejoined(saved, state)

    def _start(self, state: TrainState, extras: Mapping[str, np.ndarray], write: Callable[..., None]) -> TrainState:
        if self._copy is not None and self.copy_fits:
            arrays = self._to_fetch(self._copy(state))
            # The transfer of a large stack would hold the loop's metrics up, so it is cut into its blocks first.
            large = [name for name in arrays if self._stacks.holds(name) and arrays[name].nbytes > _LARGE_BYTES]
            members: dict[str, Any] = {}
            for name in large:
                members |= self._stacks.unstacked({name: arrays.pop(name)})
            self._pending = self._thread.submit(write, arrays, members | dict(extras))
            return state
        unsharded = self._to_unsharded(state)
        arrays = self._to_fetch(unsharded)
        _move_to_host(arrays, map, fetch_between_steps)
        self._pending = self._thread.submit(write, arrays, dict(extras))
        if any(isinstance(array, jax.Array) for array in arrays.values()):
            self.wait()
        return self._to_sharded(unsharded)

    def _to_fetch(self, state: TrainState) -> dict[str, Any]:
        """Return the arrays of `state`, but for those that the base or the host has already."""
        had = self._left_out.keys() | self._on_host.keys()
        return {name: array for name, array in _stored(state).items() if not had.issuperset(self._stacks.members(name))}

    def _without_base(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        return {name: array for name, array in arrays.items() if name not in self._left_out}

    def last_arrays(self) -> dict[str, np.ndarray] | None:
        """Return the weights of the `last` save once they are on the host, or `None` if other hosts hold parts."""
        if self._pending is not None:
            either: list[Future[Any]] = [self._last_arrays, self._pending]
            wait(either, return_when=FIRST_COMPLETED)
        self.check()
        arrays = self._last_arrays.result(timeout=0)
        return arrays if all(isinstance(array, np.ndarray) for array in arrays.values()) else None

    def wait(self) -> None:
        """Wait until the last save is on disk, and raise its error if it failed."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        """Let the thread end after the save that it is writing, without waiting for that."""
        self._thread.shutdown(wait=False)
        self._copiers.shutdown(wait=False)

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting for one that is still running."""
        if self._pending is not None and self._pending.done():
            self.wait()

    @functools.cached_property
    def copy_fits(self) -> bool:
        """Whether every device has room for a copy."""
        return all(hosts.gather(has_room(self._device, self._shapes)))

    def _write(
        self, step: int, kept: Kept, host_copies: Callable[[Any], Any], held: Arrays, more: Arrays, *, last: bool
    ) -> None:
        """`held` are arrays in the devices' stacks, and `more` are under the names of the checkpoint already."""
        for each in (held, more):  # During training they go one at a time: the loop's metrics queue behind each.
            _move_to_host(each, self._copiers.map if last else map, to_numpy)
        arrays = self._without_base(self._stacks.unstacked(held) | more) | self._on_host
        self._on_host = {name: arrays[name] for name in self._frozen if isinstance(arrays.get(name), np.ndarray)}
        matrices = self._without_base({f"params.{name}": matrix for name, matrix in host_copies(arrays).items()})
        arrays |= {name: self._quantized.rows.to_store(matrix) for name, matrix in matrices.items()}
        if last:
            self._last_arrays.set_result({name: arrays[name] for name in arrays if name.startswith("params.")})
        self.checkpoints.write(step, arrays, self._frozen, self.in_base)
        self.checkpoints.prune(kept)
        self.ended = time.perf_counter()


def _frozen(trainer: Trainer) -> set[str]:
    return {each for name in trainer.method.storage.frozen for each in trainer.model_info.stacks.members(name)}


def checkpoint_bytes(trainer: Trainer, in_base: Collection[str] = ()) -> int:
    state, quantized = trainer.abstract_unsharded_state, trainer.quantized
    left_out = trainer.method.storage.frozen.intersection(in_base)
    host_copies = sum(state.params[name].size for name in quantized.names - left_out) * HOST_DTYPE.itemsize
    state = state._replace(params={name: leaf for name, leaf in state.params.items() if name not in left_out})
    return host_copies + sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(quantized.detached(state)))


def _placed(tensor: np.ndarray, like: Any) -> jax.Array:
    """Put a tensor on the mesh, in the type in which the run holds it."""
    held = np.asarray(tensor, like.dtype)
    return jax.block_until_ready(jax.make_array_from_callback(like.shape, like.sharding, held.__getitem__))


def _stored(state: TrainState) -> dict[str, Any]:
    return {_stored_name(name): _as_stored(leaf) for name, leaf in named_leaves(state).items()}


def _as_stored(leaf: Any) -> Any:
    """A random key, which an optimizer's state may hold, is stored as its raw data."""
    if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    if isinstance(leaf, jax.Array):
        return jax.random.key_data(leaf)
    return jax.eval_shape(jax.random.key_data, leaf).update(sharding=leaf.sharding)


def _as_held(array: Any, like: Any) -> Any:
    """Muon's momentum has the type of the matmuls, which another device may choose otherwise."""
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(array)
    return array if array.dtype == like.dtype else array.astype(like.dtype)


def _stored_name(name: str) -> str:
    """Checkpoints call every optimizer's state `adam`, and the fields of a method's state by their own names."""
    return re.sub(r"^opt_state\.", "adam.", name).removeprefix("method_state.")


def _shardings(state: TrainState) -> TrainState:
    return jax.tree.map(lambda leaf: leaf.sharding, state)


def _in_place(
    convert: Callable[[TrainState], TrainState], before: TrainState, after: TrainState
) -> Callable[[TrainState], TrainState]:
    """Compile `convert` with its argument donated, so that it needs no room for a second state.

    A few leaves have another shape in each form. JAX would warn that it cannot reuse them, so they are not donated.
    """
    old, new = named_leaves(before), named_leaves(after)
    same = {name for name in old.keys() & new.keys() if old[name].shape == new[name].shape}
    compiled = jax.jit(
        lambda donated, kept: convert(replace_leaves(before, donated | kept)),
        out_shardings=_shardings(after),
        donate_argnums=0,
    )

    def call(state: TrainState) -> TrainState:
        leaves = named_leaves(state)
        return compiled({name: leaves.pop(name) for name in same}, leaves)

    return call


def _move_to_host(arrays: Arrays, for_each: Callable[..., Iterable[None]], fetch: Callable[[Any], np.ndarray]) -> None:
    """Replace each array by its host copy, so that the device's is freed. Orbax fetches those that span hosts."""

    def move(name: str) -> None:
        array = arrays[name]
        if isinstance(array, jax.Array) and (array.is_fully_addressable or array.is_fully_replicated):
            arrays[name] = fetch(array)

    list(for_each(move, list(arrays)))
