"""A window over quantised weights: what it has learnt goes to the host copies whenever it moves."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jsparse.layers.window import ColumnWindow, window_starts
from jsparse.parallel.split import Split
from jsparse.training.placement import Placement, has_room
from jsparse.training.quantized import COPY_THREADS, HOST_DTYPE, Arrays, QuantizedWeights
from jsparse.training.state import TrainState, Weights


class QuantizedWindows(QuantizedWeights):
    """Carries the windows between the devices and a state's `HostCopies`. `splits` cut the windows among shards."""

    def __init__(self, placement: Placement, windows: Mapping[str, ColumnWindow], splits: Mapping[str, Split]) -> None:
        super().__init__(placement)
        self.windows, self._splits = self.stacks.for_each_block(windows), splits
        self.overlaps: bool | None = None
        """Whether the devices have room for a move's windows beside a step. The first move decides."""

    def host_copy(self, values: Any) -> np.ndarray:
        """Windows will be written there, so it must have memory of its own."""
        return np.array(values, HOST_DTYPE, order="C")

    def attached(self, state: TrainState, host_copies: Arrays, *, first: bool) -> TrainState:
        """The `first` state takes its master weights from the host copies."""
        state = state._replace(host_copies=HostCopies(host_copies, self.windows, np.asarray(state.opt_state.turns)))
        if first:
            master = state.method_state.master
            for name, window in self._sent(state.host_copies.first_windows(), master).items():
                master[name].delete()
                master[name] = jax.block_until_ready(window.astype(np.float32))
        return state

    def moving(self, abstract: TrainState) -> TrainState:
        master = abstract.method_state.master
        windows = {name: jax.ShapeDtypeStruct(m.shape, HOST_DTYPE, sharding=m.sharding) for name, m in master.items()}
        return _with_exchange(abstract, windows)

    def move(self, state: TrainState, program: Callable[[TrainState], TrainState]) -> TrainState:
        """If there is room, the transfers in both directions overlap with the steps."""
        host_copies, master = state.host_copies, state.method_state.master
        if self.overlaps is None:
            self.overlaps = has_room(self.placement.mesh.local_devices[0], self.moving(state).method_state.exchange)
        if not self.overlaps:
            jax.block_until_ready(master)
        state = super().move(_with_exchange(state, self._sent(host_copies.entering(), master)), program)
        leaving = state.method_state.exchange
        if self.overlaps:  # They go one by one, since a step's metrics would wait behind all that is queued.
            for name in list(filter(self.stacks.holds, leaving)):
                leaving |= self.stacks.unstacked({name: leaving.pop(name)})
            host_copies.move(lambda: self._fetched(leaving))
        else:
            jax.copy_to_host_async(leaving)
            fetched = self.stacks.unstacked(self._fetched(leaving))
            host_copies.move(lambda: fetched)
        return _with_exchange(state, None)

    def for_checkpoint(self, state: TrainState) -> Callable[[Mapping[str, Any]], Arrays]:
        with_masters = state.host_copies.settled()
        return lambda arrays: with_masters({name: self.rows.fetched(arrays[f"master.{name}"]) for name in self.windows})

    def hold(self, host_copies: "HostCopies", writing: Future[None] | None) -> None:
        host_copies.reader = writing

    def host_bytes(self, abstract: TrainState) -> int:
        """The host also holds the windows that come and those that go."""
        windows = sum(master.size for master in abstract.method_state.master.values())
        return super().host_bytes(abstract) + 2 * windows * HOST_DTYPE.itemsize

    def _sent(self, windows: Arrays, like: Weights) -> Weights:
        """Put every block's `windows` on the devices, laid out as the arrays in `like` are."""
        sent: Weights = {}
        for name, window in windows.items():
            if name in self._splits:
                window = self._splits[name].to_sharded(window, self.model_info.axis.size)
            self.stacks.put(sent, name, self.rows.sent(window, like[self.stacks.stack_of(name)].sharding))
        return sent

    def _fetched(self, windows: dict[str, Array]) -> Arrays:
        """This empties `windows`, so that the devices' copies are freed as they arrive."""
        fetched = {name: self.rows.fetched(windows.pop(name)) for name in list(windows)}
        splits, shards = self._splits, self.model_info.axis.size
        return {n: splits[n].to_unsharded(w, shards) if n in splits else w for n, w in fetched.items()}


def _with_exchange(state: TrainState, windows: Any) -> TrainState:
    return state._replace(method_state=state.method_state._replace(exchange=windows))


class HostCopies:
    """Holds unsharded matrices whose `windows` are at the places `turns`, and changes them where they lie.

    After a move, a thread stores the windows that have left and cuts out those of the next move. While a checkpoint is
    written from the matrices, the windows that leave wait beside them, so a slow disk holds up no move.
    """

    def __init__(self, matrices: Arrays, windows: Mapping[str, ColumnWindow], turns: np.ndarray) -> None:
        self._matrices, self._windows, self._turns = matrices, windows, turns
        self._waiting: list[tuple[np.ndarray, Arrays]] = []
        self._thread = ThreadPoolExecutor(1, "jsparse-host")
        self._copiers = ThreadPoolExecutor(COPY_THREADS, "jsparse-copy")
        self._next = self._thread.submit(self._cut, turns + 1)
        self.reader: Future[None] | None = None
        """The job that reads what `settled` gave. No window is stored until it is done."""

    def first_windows(self) -> Arrays:
        return self._cut(self._turns)

    def entering(self) -> Arrays:
        """Return the windows of the next place, without what the present ones have learnt."""
        return self._next.result()

    def move(self, leaving: Callable[[], Arrays]) -> None:
        """`leaving` fetches the windows that the devices have left, and may wait for them."""
        left, self._turns = self._turns, self._turns + 1

        def exchange() -> Arrays:
            self._waiting.append((left, leaving()))
            if self.reader is None or self.reader.done():
                self._store()
            return self._cut(left + 2)

        self._next = self._thread.submit(exchange)

    def settled(self) -> Callable[[Mapping[str, Any]], Arrays]:
        """Return a function from the unsharded masters to the whole matrices. The last `reader` must be done."""
        self._next.result()
        self._store()
        turns = self._turns

        def whole(masters: Mapping[str, Any]) -> Arrays:
            self._put(turns, masters)
            return self._matrices

        return whole

    def _store(self) -> None:
        while self._waiting:
            self._put(*self._waiting.pop(0))

    def _put(self, turns: np.ndarray, windows: Mapping[str, Any]) -> None:
        def put(name: str, start: int) -> None:
            place = self._place(name, start)
            place[...] = np.asarray(windows[name], self._matrices[name].dtype).view(np.uint16).reshape(place.shape)

        self._for_each(put, turns)

    def _cut(self, turns: np.ndarray) -> Arrays:
        def cut(name: str, start: int) -> np.ndarray:
            window, width = self._place(name, start).copy(), self._windows[name].width
            for earlier, values in self._waiting:
                shift = self._starts(earlier)[name] - start
                if abs(shift) < width:
                    newer = values[name].view(np.uint16).reshape(window.shape)
                    window[..., max(shift, 0) : width + shift] = newer[..., max(-shift, 0) : width - shift]
            return window.reshape(len(window), -1).view(self._matrices[name].dtype)

        return self._for_each(cut, turns)

    def _for_each(self, job: Callable[[str, int], Any], turns: np.ndarray) -> dict[str, Any]:
        starts = self._starts(turns)
        return dict(zip(starts, self._copiers.map(job, starts, starts.values()), strict=True))

    def _starts(self, turns: np.ndarray) -> dict[str, int]:
        return window_starts(self._windows, turns)

    def _place(self, name: str, start: int) -> np.ndarray:
        """Return a view `[out, groups, width]`. NumPy copies integers faster than a type that it does not know."""
        matrix, window = self._matrices[name], self._windows[name]
        return matrix.view(np.uint16).reshape(len(matrix), -1, window.span)[..., start : start + window.width]
