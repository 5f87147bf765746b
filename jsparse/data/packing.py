"""Several short examples in a row."""

import bisect
import collections
import heapq
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jsparse.data.batches import (
    IGNORE,
    Examples,
    Joined,
    LengthGroups,
    NumberedBatch,
    count_batches,
    length_groups,
    row_length,
)

_SPARE_ROWS = 0.02


class PackedBatch(NamedTuple):
    """A `Batch` whose rows number their examples from 0. The padding has the number after the last."""

    inputs: np.ndarray  # int32 [rows, length]
    targets: np.ndarray  # int32 [rows, length]
    segment_ids: np.ndarray  # int32 [rows, length]


class Packed:
    """Holds each of `examples` once and whole, in rows of `length`. Their lengths alone decide which share a row."""

    def __init__(self, examples: Examples, length: int) -> None:
        self.examples, self.length, self._lengths = examples, length, examples.lengths
        rows = assign_rows(self._lengths, length)
        counts, filled = np.bincount(rows), np.bincount(rows, self._lengths)
        self._members, self._first_member = np.argsort(rows, kind="stable"), np.append(0, np.cumsum(counts))
        self._filled = filled.astype(np.int64)
        self.max_segments = int((counts + (filled < length)).max(initial=1))
        """The most segments in any row. Its padding counts as one."""

    def __len__(self) -> int:
        return len(self._filled)

    @property
    def lengths(self) -> np.ndarray:
        return self._filled

    @property
    def fill(self) -> float:
        """The share of the rows that is not padding."""
        return float(self._filled.mean()) / self.length

    def take(self, indices: ArrayLike) -> Any:
        rows = np.asarray(indices, np.int64)
        kind = NumberedBatch if isinstance(self.examples.take(rows[:0]), NumberedBatch) else PackedBatch
        fills = (IGNORE if name == "targets" else 0 for name in kind._fields)
        batch = kind._make(np.full((len(rows), self.length), fill, np.int32) for fill in fills)
        for place, row in enumerate(rows):
            members = self._members[self._first_member[row] : self._first_member[row + 1]]
            apart, lengths, filled = self.examples.take(members), self._lengths[members], self._filled[row]
            used = np.arange(self.examples.length) < lengths[:, None]
            for name, array in apart._asdict().items():
                getattr(batch, name)[place, :filled] = array[used]
            batch.segment_ids[place] = np.repeat(np.arange(len(members) + 1), [*lengths, self.length - filled])
        return batch


class PackedGroups(LengthGroups, Packed):
    """Groups of rows of several lengths, each packed by itself."""

    def __init__(self, parts: Sequence[Packed], budget: int) -> None:
        LengthGroups.__init__(self, parts, budget)
        self.examples = Joined([part.examples for part in parts])
        self.max_segments = max(part.max_segments for part in parts)

    @property
    def fill(self) -> float:
        return float(self.lengths.sum()) / sum(len(part) * part.length for part in self.parts)


def with_segments(batch: Any) -> PackedBatch:
    """Return the tokens of any batch with its segments. A row that is not packed is one."""
    return PackedBatch(batch.inputs, batch.targets, getattr(batch, "segment_ids", np.zeros_like(batch.inputs)))


def pack_rows(examples: Examples, length: int) -> Packed:
    """Return `examples` in rows of `length`. A group that needs longer rows keeps its own."""
    parts = [Packed(group, max(group.length, length)) for group in length_groups(examples)]
    return PackedGroups(parts, examples.budget) if isinstance(examples, LengthGroups) else parts[0]


def packed_length(examples: Examples, block_size: int, min_rows: int = 1) -> int:
    """Return `block_size`, or less if the examples would then fill fewer than `min_rows`. Each still fits in a row."""
    shortest = length_groups(examples)[0]
    return max(shortest.length, row_length(int(shortest.lengths.sum()) // min_rows, block_size))


def max_segments(*sets: Examples | None) -> int | None:
    """Return the most segments in any row of `sets`, or `None` if they are not packed."""
    return max((examples.max_segments for examples in sets if isinstance(examples, Packed)), default=None)


def describe_packing(packed: Packed, batch_size: int) -> str:
    records = len(packed.examples) / count_batches(packed, batch_size)
    return f"packed: a step holds {records:,.1f} records on average, which fill {packed.fill:.1%} of their rows"


def assign_rows(lengths: np.ndarray, room: int) -> np.ndarray:
    """Return the row of each of `lengths` [n], placed from the longest down.

    Best fit needs the fewest rows, but leaves the shortest examples to themselves. Worst fit gives all rows about
    equally many, which keeps steps alike and attention's workspace small. It is taken if it needs few rows more.
    """
    # Equal lengths are shuffled, or a file that is sorted by its answers would give rows of one answer.
    order = np.random.default_rng(0).permutation(len(lengths))
    order = order[np.argsort(-lengths[order], kind="stable")]
    falling = lengths[order].tolist()
    tight = _best_fit(falling, room)
    even = _worst_fit(falling, room, int((1 + _SPARE_ROWS) * (max(tight, default=0) + 1)))
    return np.array(even or tight, np.int64)[np.argsort(order)]


def _best_fit(lengths: list[int], room: int) -> list[int]:
    """Put each length in turn into the fullest row that can take it, or into a new one. Return their rows."""
    rows, new_rows = [], itertools.count()
    rows_by_gap: dict[int, list[int]] = collections.defaultdict(list)
    gaps: list[int] = []  # These are the gaps that some row has, ascending.
    for length in lengths:
        place = bisect.bisect_left(gaps, length)
        if place == len(gaps):
            row, gap = next(new_rows), room
        else:
            gap = gaps[place]
            row = rows_by_gap[gap].pop()
            if not rows_by_gap[gap]:
                del gaps[place]
        if not rows_by_gap[gap - length]:
            bisect.insort(gaps, gap - length)
        rows_by_gap[gap - length].append(row)
        rows.append(row)
    return rows


def _worst_fit(lengths: list[int], room: int, count: int) -> list[int]:
    """Put each length in turn into the emptiest of `count` rows. Return their rows, or [] if one does not fit."""
    heap, rows = list(range(count)), []  # The heap holds `filled * count + row`.
    for length in lengths:
        if heap[0] // count + length > room:
            return []
        rows.append(heapq.heapreplace(heap, heap[0] + length * count) % count)
    return rows
