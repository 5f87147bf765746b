"""Several sources of data, each with a fixed share of the rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jsparse.data.batches import Examples, Joined, LengthGroups, ShuffledEpochs, length_groups


class Source(NamedTuple):
    """One entry of `data`, in rows like those of the whole run."""

    name: str
    share: float
    train: Examples
    validation: Examples | None


class MixedEpochs(ShuffledEpochs):
    """A `BatchSource` whose epochs have `rows[i]` rows of `sources[i]`, on average.

    The sources take turns, so each has its share of any stretch of the run. Each goes through all its rows before it
    repeats one, in a new order every time, and goes on in the next epoch where it stopped.
    """

    def __init__(self, sources: Sequence[Examples], rows: Sequence[float], batch_size: int, seed: int) -> None:
        passes = [count / len(source) for source, count in zip(sources, rows, strict=True)]
        by_length: dict[int, list[tuple[Examples, float]]] = {}
        for source, times in zip(sources, passes, strict=True):
            for index, group in enumerate(length_groups(source)):
                by_length.setdefault(index, []).append((group, times * len(group)))
        groups = [_Turns(members, (seed % 2**64, index)) for index, members in by_length.items()]
        budgets = [source.budget for source in sources if isinstance(source, LengthGroups)]
        super().__init__(LengthGroups(groups, budgets[0]) if budgets else groups[0], batch_size, seed)

    def _example_orders(self, epoch: int) -> list[np.ndarray]:
        return [epoch * len(group) + np.arange(len(group)) for group in self._groups]


class _Turns:
    """An endless series of rows of one length, of which an epoch takes `len(self)`.

    `members` are the sources' rows of that length, each with the number of them that an epoch takes.
    """

    def __init__(self, members: Sequence[tuple[Examples, float]], seed: tuple[int, ...]) -> None:
        self._joined = Joined([examples for examples, _ in members])
        self._counts, self.length = [count for _, count in members], self._joined.length

        @functools.lru_cache(2 * len(members))
        def order(member: int, done: int) -> np.ndarray:
            return np.random.default_rng((*seed, member, done)).permutation(len(members[member][0]))

        self._order = order

    def __len__(self) -> int:
        return math.ceil(round(sum(self._counts), 6))

    @property
    def lengths(self) -> np.ndarray:
        return self._joined.lengths[self._rows(np.arange(len(self)))]

    def take(self, indices: ArrayLike) -> Any:
        return self._joined.take(self._rows(np.asarray(indices, np.int64)))

    def _rows(self, turns: np.ndarray) -> np.ndarray:
        """Give each member in order its share of the `turns` [n] that are left, evenly spaced. Return their rows."""
        rows, first_row = np.full(len(turns), -1), 0
        for member, examples in enumerate(self._joined.parts):
            if len(examples):
                share = self._counts[member] / sum(self._counts[member:])
                before, after = (np.floor(turn * share + 0.5).astype(np.int64) for turn in (turns, turns + 1))
                for place in np.flatnonzero((after > before) & (rows < 0)):
                    done, row = divmod(int(before[place]), len(examples))
                    rows[place] = first_row + self._order(member, done)[row]
                turns, first_row = turns - before, first_row + len(examples)
        return rows


def rows_in_epoch(sources: Sequence[Source]) -> list[float]:
    """Return each source's rows in an epoch, which is as long as it would be without weights."""
    total = sum(len(source.train) for source in sources)
    return [source.share * total for source in sources]


def describe_sources(sources: Sequence[Source]) -> list[str]:
    lines = []
    for number, (source, rows) in enumerate(zip(sources, rows_in_epoch(sources), strict=True), 1):
        loss = "" if source.validation is None else f"; its validation loss is val_loss_{number}"
        passes = f"{rows / len(source.train):,.2f} passes over its {len(source.train):,}"
        lines.append(f"{source.name} gives {source.share:.1%} of the rows, which in an epoch is {passes}{loss}")
    return lines


def measure_sources(
    measure: Callable[[Examples], dict[str, float]], validation: Examples, sources: Sequence[Source]
) -> dict[str, float]:
    """Return the means that `measure` gives on `validation`.

    If the `sources` have parts of it, each counts by its share, as in training, and gives its own as "loss_NUMBER".
    """
    measured, shares = {}, []
    for number, source in enumerate(sources, 1):
        if source.validation is not None:
            measured[number] = measure(source.validation)
            shares.append(source.share)
    if not measured:
        return measure(validation)
    names = next(iter(measured.values()))
    means = {name: float(np.average([own[name] for own in measured.values()], weights=shares)) for name in names}
    return means | {f"loss_{number}": own["loss"] for number, own in measured.items()}
