"""The bfloat16 originals, on the host, of the matrices that the devices hold in 8 bits."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from jsparse.layers.window import Window, window_starts

Arrays = dict[str, np.ndarray]

COPY_THREADS = 8
"""Large copies on the host at a time. One alone is bound by the page faults of its new array.

Their threads last as long as the run: new ones would land in other arenas of malloc, each of which keeps what it frees.
"""


class HostCopies:
    """Unsharded matrices, of which `windows` train, at the places `turns`. They are changed where they lie.

    After a move, a thread stores the windows that have left and cuts out those of the next move. While a checkpoint is
    written from the matrices, the windows that leave wait beside them, so a slow disk holds up no move.
    """

    def __init__(self, matrices: Arrays, windows: Mapping[str, Window], turns: np.ndarray) -> None:
        self._matrices, self._windows, self._turns = matrices, windows, turns
        self._waiting: list[tuple[np.ndarray, Arrays]] = []
        self._thread = ThreadPoolExecutor(1, "jsparse-originals")
        self._copiers = ThreadPoolExecutor(COPY_THREADS, "jsparse-copy")
        self._next = self._thread.submit(self._cut, turns + 1)
        self.reader: Future[None] | None = None
        """The job that reads what `settled` gave. No window is stored until it is done."""

    def first_windows(self) -> Arrays:
        return self._cut(self._turns)

    def entering(self) -> Arrays:
        """The windows of the next place, without what the present ones have learnt."""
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
        """A function from the windows' unsharded masters to the whole matrices. The last `reader` must be done."""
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
                if abs(shift := self._starts(earlier)[name] - start) < width:
                    newer = values[name].view(np.uint16).reshape(window.shape)
                    window[..., max(shift, 0) : width + shift] = newer[..., max(-shift, 0) : width - shift]
            return window.reshape(len(window), -1).view(self._matrices[name].dtype)

        return self._for_each(cut, turns)

    def _for_each(self, job: Callable[[str, int], Any], turns: np.ndarray) -> dict[str, Any]:
        starts = self._starts(turns)
        return dict(zip(starts, self._copiers.map(job, starts, starts.values()), strict=True))

    def _starts(self, turns: np.ndarray) -> dict[str, int]:
        return window_starts(self._windows, turns) if self._windows else {}

    def _place(self, name: str, start: int) -> np.ndarray:
        """`[out, groups, width]`, a view. NumPy copies integers faster than a type that it does not know."""
        matrix, window = self._matrices[name], self._windows[name]
        return matrix.view(np.uint16).reshape(len(matrix), -1, window.span)[..., start : start + window.width]
