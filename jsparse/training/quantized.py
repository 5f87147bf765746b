"""Resting weights in one byte: the traffic between the devices' working copies and the host's originals."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec as P

from jsparse.ops.fp8 import encode_weight, weight_scale_for
from jsparse.training.host_copies import Arrays, HostCopies
from jsparse.training.placement import Placement, has_room
from jsparse.training.state import TrainState, Weights

HOST_DTYPE = np.dtype(jnp.bfloat16)


class QuantizedWeights:
    """A working copy follows from its original and its scale alone, so rounding never adds up and resuming is exact.

    A process keeps the originals of its `rows` only. Where no weight rests in one byte, `names` is empty and
    states pass through unchanged.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement, self.model_info, self.rows = placement, placement.model_info, placement.host_rows
        self.names = self.model_info.scales.keys()
        self.windows = getattr(placement.method, "windows", {}) if self.names else {}
        self._splits = getattr(placement.method, "splits", {})
        self.overlaps: bool | None = None
        """Whether the devices have room for a move's windows beside a step. The first move decides."""

    def original(self, values: Any) -> np.ndarray:
        """`values` in memory of their own if windows will be written there."""
        return np.array(values, HOST_DTYPE, order="C", copy=True if self.windows else None)

    def working_copy(self, name: str, original: np.ndarray, scale: Any = None) -> Weights:
        """The matrix in 8 bits on the mesh, and its scale: the given one, or one that suits it."""
        matrix = self.placement.send(name, original)
        made = _narrowing(matrix.sharding, self.placement.shardings(P()))(matrix, scale)
        return dict(zip((name, self.model_info.scales[name]), jax.block_until_ready(made), strict=True))

    def attached(self, state: TrainState, matrices: Arrays, *, first: bool) -> TrainState:
        """`state` with these originals. The `first` state takes its masters from them."""
        if not self.names:
            return state
        turns = np.asarray(state.opt_state.turns) if self.windows else np.zeros(0, np.int32)
        state = state._replace(host_copies=HostCopies(matrices, self.windows, turns))
        if first and self.windows:
            for name, window in state.host_copies.first_windows().items():
                state.master[name] = self._sent(name, window.astype(np.float32), state.master[name])
        return state

    def detached(self, state: TrainState) -> TrainState:
        """Without the working copies and the originals."""
        return state._replace(params={n: w for n, w in state.params.items() if n not in self.names}, host_copies=None)

    def moving(self, state: TrainState) -> TrainState:
        """The shapes of what a move takes."""
        masters = {name: state.master[name] for name in self.windows}
        windows = jax.tree.map(lambda m: jax.ShapeDtypeStruct(m.shape, HOST_DTYPE, sharding=m.sharding), masters)
        return state._replace(host_copies=windows or None)

    def move(self, state: TrainState, program: Callable[[TrainState], TrainState]) -> TrainState:
        """Run the compiled move. If there is room, the transfers in both directions overlap with the steps."""
        if (host_copies := state.host_copies) is None:
            return program(state)
        if self.overlaps is None:
            self.overlaps = has_room(self.placement.mesh.local_devices[0], self.moving(state).host_copies)
        if not self.overlaps:
            jax.block_until_ready(state.master)
        entering = {name: self._sent(name, w, state.master[name]) for name, w in host_copies.entering().items()}
        state = program(state._replace(host_copies=entering))
        fetch = functools.cache(functools.partial(self._fetched, state.host_copies))
        if not self.overlaps:  # Else they go one by one: a step's metrics would wait behind all that is queued.
            jax.copy_to_host_async(state.host_copies)
            fetch()
        host_copies.move(fetch)
        return state._replace(host_copies=host_copies)

    def host_bytes(self, abstract: TrainState) -> int:
        """Of all rows: the originals, with the windows that come and those that go."""
        matrices = sum(self.model_info.shapes[name].size for name in self.names)
        return (matrices + 2 * sum(abstract.master[name].size for name in self.windows)) * HOST_DTYPE.itemsize

    def _sent(self, name: str, window: np.ndarray, like: Array) -> Array:
        if (split := self._splits.get(name)) is not None:
            window = split.to_sharded(window, self.model_info.axis.size)
        return self.rows.sent(window, like.sharding)

    def _fetched(self, windows: dict[str, Array]) -> Arrays:
        """It empties `windows`, so that the devices' copies are freed as they arrive."""
        fetched = {name: self.rows.fetched(windows.pop(name)) for name in list(windows)}
        splits, shards = self._splits, self.model_info.axis.size
        return {n: splits[n].to_unsharded(w, shards) if n in splits else w for n, w in fetched.items()}


@functools.cache
def _narrowing(*shardings: Any) -> Any:
    def narrow(matrix: Array, scale: Array | None) -> tuple[Array, Array]:
        scale = weight_scale_for(matrix) if scale is None else scale
        return encode_weight(matrix, scale), scale

    return jax.jit(narrow, out_shardings=shardings)
