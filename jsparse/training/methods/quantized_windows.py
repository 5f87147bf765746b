"""A window over quantised weights: what it has learnt goes to the host copies whenever it moves."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from jsparse.layers.window import ColumnWindow, window_starts
from jsparse.parallel.mesh import on_device
from jsparse.parallel.split import Split
from jsparse.training.fetching import fetch_between_steps
from jsparse.training.placement import Placement, device_bytes, has_room
from jsparse.training.quantized import COPY_THREADS, HOST_DTYPE, Arrays, QuantizedWeights
from jsparse.training.state import TrainState, Weights

_MOST_BESIDE_STEPS = 2**31
"""The most bytes that a move leaves to a thread to fetch. That is slow, and with experts the next move would wait."""


class QuantizedWindows(QuantizedWeights):
    """Carries the windows' frames between the devices and a state's `HostCopies`. `splits` cut them among shards."""

    changes = True

    def __init__(self, placement: Placement, windows: Mapping[str, ColumnWindow], splits: Mapping[str, Split]) -> None:
        super().__init__(placement)
        self.windows, self._splits = self.stacks.for_each_block(windows), splits
        self.overlaps: bool | None = None
        """Whether a move's transfers run beside the steps, which takes room on the devices. The first move decides."""

    def attached(self, state: TrainState, host_copies: Arrays, *, first: bool) -> TrainState:
        """The margins come from the host copies, and so do the master weights of the `first` state."""
        held = HostCopies(host_copies, self.windows, np.asarray(state.opt_state.turns))
        master = state.method_state.master
        for name, window in (held.present_windows() if first else {}).items():
            self.stacks.put(master, name, jax.block_until_ready(self._send(name, window, master).astype(np.float32)))
        return _with_margins(state, self._sent(held.margins(), master) or None)._replace(host_copies=held)

    def detached(self, state: TrainState) -> TrainState:
        return _with_margins(super().detached(state), None)

    def rejoined(self, detached: TrainState, state: TrainState) -> TrainState:
        return _with_margins(super().rejoined(detached, state), state.method_state.margins)

    def moving(self, abstract: TrainState) -> TrainState:
        def frame(name: str, master: Any) -> jax.ShapeDtypeStruct:
            columns = self.windows[name].frame.columns(self.model_info.shapes[name].shape[-1])
            return jax.ShapeDtypeStruct((*master.shape[:-1], columns), HOST_DTYPE, sharding=on_device(master.sharding))

        return _with_exchange(abstract, {name: frame(name, m) for name, m in abstract.method_state.master.items()})

    def move(self, state: TrainState, program: Callable[[TrainState], TrainState]) -> TrainState:
        host_copies, master = state.host_copies, state.method_state.master
        if self.overlaps is None:
            frames, device = self.moving(state).method_state.exchange, self.placement.mesh.local_devices[0]
            self.overlaps = has_room(device, frames) and device_bytes(frames) <= _MOST_BESIDE_STEPS
        if not self.overlaps:
            jax.block_until_ready(master)
        state = super().move(_with_exchange(state, self._sent(host_copies.entering(), master)), program)
        leaving = state.method_state.exchange
        if self.overlaps:  # They go one by one, since a step's metrics would wait behind all that is queued.
            for name in list(filter(self.stacks.holds, leaving)):
                leaving |= self.stacks.unstacked({name: leaving.pop(name)})
            host_copies.move(lambda: self._fetched(leaving, self.rows.fetched))
        else:
            fetch = fetch_between_steps if self.rows.parts == 1 else self.rows.fetched
            fetched = self.stacks.unstacked(self._fetched(leaving, fetch))
            host_copies.move(lambda: fetched)
        return _with_exchange(state, None)

    def for_checkpoint(self, state: TrainState) -> Callable[[Mapping[str, Any]], Arrays]:
        with_masters = state.host_copies.settled()
        return lambda arrays: with_masters({name: self.rows.fetched(arrays[f"master.{name}"]) for name in self.windows})

    def hold(self, host_copies: "HostCopies", writing: Future[None] | None) -> None:
        host_copies.reader = writing

    def host_bytes(self, abstract: TrainState) -> int:
        """The host also holds the frames that come and those that go."""
        frames = sum(frame.size for frame in self.moving(abstract).method_state.exchange.values())
        return super().host_bytes(abstract) + 2 * frames * HOST_DTYPE.itemsize

    def _sent(self, windows: Arrays, like: Weights) -> Weights:
        """Put every block's `windows` on the devices, laid out as the arrays in `like` are."""
        sent: Weights = {}
        for name, window in windows.items():
            self.stacks.put(sent, name, self._send(name, window, like))
        return sent

    def _send(self, name: str, window: np.ndarray, like: Weights) -> Array:
        if name in self._splits:
            window = self._splits[name].to_sharded(window, self.model_info.axis.size)
        return self.rows.sent(window, on_device(like[self.stacks.stack_of(name)].sharding))

    def _fetched(self, windows: dict[str, Array], fetch: Callable[[Array], np.ndarray]) -> Arrays:
        """This empties `windows`, so that the devices' copies are freed as they arrive."""
        fetched = {name: fetch(windows.pop(name)) for name in list(windows)}
        splits, shards = self._splits, self.model_info.axis.size
        return {n: splits[n].to_unsharded(w, shards) if n in splits else w for n, w in fetched.items()}


def _with_exchange(state: TrainState, windows: Any) -> TrainState:
    return state._replace(method_state=state.method_state._replace(exchange=windows))


def _with_margins(state: TrainState, margins: Weights | None) -> TrainState:
    return state._replace(method_state=state.method_state._replace(margins=margins))


class HostCopies:
    """Holds unsharded matrices whose `windows` are at the places `turns`, and changes them where they lie.

    After a move, a thread stores the windows that have left and cuts out those of the next move. While a checkpoint is
    written from the matrices, the windows that leave wait beside them, so a slow disk holds up no move. Windows come
    and go in their frames.
    """

    def __init__(self, matrices: Arrays, windows: Mapping[str, ColumnWindow], turns: np.ndarray) -> None:
        self._matrices, self._windows, self._turns = matrices, windows, turns
        self._waiting: list[tuple[np.ndarray, Arrays]] = []
        self._thread = ThreadPoolExecutor(1, "jsparse-host")
        self._copiers = ThreadPoolExecutor(COPY_THREADS, "jsparse-copy")
        self._next = self._thread.submit(self._cut, turns + 1)
        self.reader: Future[None] | None = None
        """The job that reads what `settled` gave. No window is stored until it is done."""

    def present_windows(self) -> Arrays:
        """Return the windows without their frames, as the matrices hold them."""
        return self._for_each(lambda name, start: self._flat(name, self._place(name, start).copy()), self._turns)

    def margins(self) -> Arrays:
        """Return the margins of the present windows that have any."""

        def cut(name: str, start: int) -> np.ndarray:
            window = self._windows[name]
            inside = start - window.frame_start(start) + np.arange(window.width)
            return self._flat(name, np.ascontiguousarray(np.delete(self._frame(name, start), inside, axis=-1)))

        starts = self._starts(self._turns)
        return {name: cut(name, start) for name, start in starts.items() if self._windows[name].has_margins}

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
            self._put(self._place, turns, masters)
            return self._matrices

        return whole

    def _store(self) -> None:
        while self._waiting:
            self._put(self._frame, *self._waiting.pop(0))

    def _put(self, view: Callable[[str, int], np.ndarray], turns: np.ndarray, windows: Mapping[str, Any]) -> None:
        def put(name: str, start: int) -> None:
            place = view(name, start)
            place[...] = np.asarray(windows[name], self._matrices[name].dtype).view(np.uint16).reshape(place.shape)

        self._for_each(put, turns)

    def _cut(self, turns: np.ndarray) -> Arrays:
        def cut(name: str, start: int) -> np.ndarray:
            frame, first = self._frame(name, start).copy(), self._windows[name].frame_start
            width = frame.shape[-1]
            for earlier, values in self._waiting:
                shift = first(self._starts(earlier)[name]) - first(start)
                if abs(shift) < width:
                    newer = values[name].view(np.uint16).reshape(frame.shape)
                    frame[..., max(shift, 0) : width + shift] = newer[..., max(-shift, 0) : width - shift]
            return self._flat(name, frame)

        return self._for_each(cut, turns)

    def _for_each(self, job: Callable[[str, int], Any], turns: np.ndarray) -> dict[str, Any]:
        starts = self._starts(turns)
        return dict(zip(starts, self._copiers.map(job, starts, starts.values()), strict=True))

    def _starts(self, turns: np.ndarray) -> dict[str, int]:
        return window_starts(self._windows, turns)

    def _place(self, name: str, start: int) -> np.ndarray:
        return _view(self._matrices[name], self._windows[name], start)

    def _frame(self, name: str, start: int) -> np.ndarray:
        window = self._windows[name]
        return _view(self._matrices[name], window.frame, window.frame_start(start))

    def _flat(self, name: str, columns: np.ndarray) -> np.ndarray:
        return columns.reshape(len(columns), -1).view(self._matrices[name].dtype)


def _view(matrix: np.ndarray, window: ColumnWindow, start: int) -> np.ndarray:
    """Return a view `[out, groups, width]`. NumPy copies integers faster than a type that it does not know."""
    return matrix.view(np.uint16).reshape(len(matrix), -1, window.span)[..., start : start + window.width]
