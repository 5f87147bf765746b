"""Examples of one length, and the orders in which training and evaluation take them."""

import copy
import functools
import itertools
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

IGNORE = -1
"""A target that carries no loss."""

ALL_ROWS = slice(None)
LENGTH_MULTIPLE = 64
FEW_TARGETS = 0.75
"""Up to this share of the tokens, the head gains more by skipping the others than it loses by its smaller tiles."""

Item = TypeVar("Item")


class Batch(NamedTuple):
    """`inputs` are always valid ids; `targets` are the ids that follow them, or `IGNORE`."""

    inputs: np.ndarray  # int32 [rows, length]
    targets: np.ndarray  # int32 [rows, length]


class NumberedBatch(NamedTuple):
    """A batch that says which sample each token is from. Its `segment_ids` count the records that share a row."""

    inputs: np.ndarray  # int32 [rows, length]
    targets: np.ndarray  # int32 [rows, length]
    segment_ids: np.ndarray  # int32 [rows, length]
    numbers: np.ndarray  # int32 [rows, length], and 0 for padding


class Examples(Protocol):
    """Rows that can be read in any order."""

    length: int
    """The tokens in a row."""

    def __len__(self) -> int: ...

    @property
    def lengths(self) -> np.ndarray:
        """For each row, the tokens after which it holds no target: int64 [len(self)]."""

    def take(self, indices: ArrayLike) -> Any:
        """Return a `Batch`, `PackedBatch` or `NumberedBatch` of the examples at `indices` [rows], maybe none."""


class BatchSource(Protocol):
    """A pure function of the step, so the step is all that a checkpoint needs to find its place in the data."""

    def __call__(self, step: int, rows: slice = ALL_ROWS) -> Batch:
        """Return the given rows of the batch of `step`. Other rows are not read."""


class Spliced:
    """The `spans` [k, 2] of `tokens` [n], each a start and a stop, as one stream. No token is copied."""

    def __init__(self, tokens: np.ndarray, spans: np.ndarray) -> None:
        self._tokens, self._starts = tokens, spans[:, 0]
        self._first_position = np.append(0, np.cumsum(spans[:, 1] - spans[:, 0]))

    def __len__(self) -> int:
        return int(self._first_position[-1])

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        span, within = _locate(self._first_position, positions)
        return self._tokens[self._starts[span] + within]


class Samples:
    """Token lists of uneven length: sample i is `tokens[offsets[i] : offsets[i + 1]]`.

    A row never holds two samples. A long sample takes several rows, and one under two tokens takes none. An id outside
    the vocabulary carries no loss as a target, and is read as 0 as an input.
    """

    def __init__(self, tokens: np.ndarray | Spliced, offsets: ArrayLike, block_size: int, vocab_size: int) -> None:
        self.tokens, self.offsets = tokens, np.asarray(offsets, np.int64)
        self.length, self.vocab_size = block_size, vocab_size
        targets = np.maximum(np.diff(self.offsets) - 1, 0)
        self._first_row = np.append(0, np.cumsum(-(-targets // block_size)))

    @classmethod
    def from_lists(cls, samples: Sequence[Sequence[int]], block_size: int, vocab_size: int) -> Self:
        tokens = np.array([token for sample in samples for token in sample], np.int64)
        return cls(tokens, np.cumsum([0, *map(len, samples)]), block_size, vocab_size)

    def only(self, chosen: np.ndarray) -> Self:
        """Return the samples for which `chosen` [samples] is true."""
        subset = copy.copy(self)
        subset._first_row = np.append(0, np.cumsum(np.diff(self._first_row) * chosen))
        return subset

    def __len__(self) -> int:
        return int(self._first_row[-1])

    @property
    def lengths(self) -> np.ndarray:
        starts, stops = self._bounds(np.arange(len(self)))
        return np.minimum(stops - starts - 1, self.length)

    def take(self, indices: ArrayLike) -> Batch:
        return _read_rows(self.tokens, *self._bounds(indices), self.length, self.vocab_size)

    def _bounds(self, indices: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return where each row begins, and where its sample ends."""
        sample, row = _locate(self._first_row, indices)
        return self.offsets[sample] + row * self.length, self.offsets[sample + 1]


class TextRows(Samples):
    """Consecutive rows over `tokens` [n]. Every token but the first is a target once, and the last row is padded."""

    def __init__(self, tokens: np.ndarray | Spliced, block_size: int) -> None:
        super().__init__(tokens, [0, len(tokens)], block_size, vocab_size=2**31)


class Records:
    """Samples in which only the tokens marked in `answers` [n] carry a loss.

    Each is one row. What passes `block_size` is cut off, and a record with no answer before that takes no row.
    """

    def __init__(self, tokens: np.ndarray, offsets: ArrayLike, answers: np.ndarray, block_size: int) -> None:
        self.tokens, self.offsets, self.answers = tokens, np.asarray(offsets, np.int64), answers
        self.length = block_size
        lengths = last_answers(self.offsets, answers, block_size)
        self._kept, self.lengths = np.flatnonzero(lengths), lengths[lengths > 0]

    def only(self, chosen: np.ndarray, longer_than: int, length: int) -> Self:
        """Return, in rows of `length`, the `chosen` [records] that fit those and are `longer_than` some length."""
        kept = chosen[self._kept] & (self.lengths > longer_than) & (self.lengths <= length)
        subset = copy.copy(self)
        subset._kept, subset.lengths, subset.length = self._kept[kept], self.lengths[kept], length
        return subset

    def __len__(self) -> int:
        return len(self._kept)

    def take(self, indices: ArrayLike) -> Batch:
        record = self._kept[np.asarray(indices, np.int64)]
        bounds = self.offsets[record], self.offsets[record + 1], self.length
        inputs, targets = _read_rows(self.tokens, *bounds)
        return Batch(inputs, np.where(_read_rows(self.answers, *bounds).targets > 0, targets, IGNORE))


def last_answers(offsets: np.ndarray, answers: np.ndarray, limit: int = sys.maxsize) -> np.ndarray:
    """Return the row length [records] that holds each record's last answer token within `limit`, or 0 if none does."""
    marks = np.asarray(answers)
    bounds = itertools.pairwise(map(int, np.asarray(offsets)))
    return np.fromiter((marks[start + 1 : stop][:limit].tobytes().rfind(1) + 1 for start, stop in bounds), np.int64)


def first_answers(offsets: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Count the tokens [records] before each record's first answer. Its very first token is never one."""
    marks = np.asarray(answers)
    bounds = itertools.pairwise(map(int, np.asarray(offsets)))
    return np.fromiter((marks[start + 1 : stop].tobytes().find(1) + 1 for start, stop in bounds), np.int64)


class Joined:
    """The examples of each of `parts`, one part after another, in rows as long as the longest part's."""

    def __init__(self, parts: Sequence[Examples]) -> None:
        self.parts, self.length = parts, max((part.length for part in parts), default=0)
        self._first_row = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._first_row[-1])

    @property
    def lengths(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.int64), *(part.lengths for part in self.parts)])

    def take(self, indices: ArrayLike) -> Any:
        owner, rows = _locate(self._first_row, indices)
        longest = max(part.length for part in self.parts)
        batches = [widened(part.take(rows[owner == i]), longest) for i, part in enumerate(self.parts)]
        order = np.argsort(np.argsort(owner, kind="stable"))
        return batches[0]._make(np.concatenate(arrays)[order] for arrays in zip(*batches, strict=True))


class LengthGroups(Joined):
    """Parts with rows of several lengths. A batch comes from one part, and has its length.

    The first part has the shortest rows, and gives `length`. A batch of another uses only so many of its rows that
    it has no more tokens than it would in rows of `budget`, but at least one. The rest carry no loss.
    """

    def __init__(self, parts: Sequence[Examples], budget: int) -> None:
        Joined.__init__(self, parts)
        self.length, self.budget = parts[0].length, budget


def length_groups(examples: Examples) -> Sequence[Examples]:
    """Return the parts of `examples` that never share a batch."""
    return examples.parts if isinstance(examples, LengthGroups) else [examples]


def used_rows(examples: Examples, batch_size: int) -> list[int]:
    """Count, for each of `length_groups`, the rows of a batch that hold examples."""
    if not isinstance(examples, LengthGroups):
        return [batch_size]
    tokens = batch_size * examples.budget
    return [batch_size, *(max(min(tokens // part.length, len(part), batch_size), 1) for part in examples.parts[1:])]


def long_batches(batch_size: int, *sets: Examples | None) -> dict[int, Fraction]:
    """Return the row lengths of all groups but the first, each with the share of a batch's rows that it uses.

    A batch is known by its length alone, so where several sets have that length, the largest share counts.
    """
    shares: dict[int, Fraction] = {}
    long = set[int]()
    for examples in filter(None, sets):
        groups = zip(length_groups(examples), used_rows(examples, batch_size), strict=True)
        for index, (group, rows) in enumerate(groups):
            if len(group):
                shares[group.length] = max(Fraction(rows, batch_size), shares.get(group.length, Fraction(0)))
                if index:
                    long.add(group.length)
    return {length: share for length, share in shares.items() if length in long}


def count_batches(examples: Examples, batch_size: int) -> int:
    return sum(_batch_counts(examples, batch_size))


class ShuffledEpochs:
    """Takes every example once an epoch, in a new order each time. Rows without a loss fill an epoch's last batch."""

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        if not len(examples):
            raise ValueError("there is no example to train on; give `data` with at least two tokens")
        self.examples, self.batch_size, self._seed = examples, batch_size, seed
        self._groups, self._used = length_groups(examples), used_rows(examples, batch_size)
        self._first_batch = np.cumsum([0, *_batch_counts(examples, batch_size)])
        self.steps_per_epoch = int(self._first_batch[-1])
        self._orders = functools.lru_cache(1)(self._epoch_orders)

    def __call__(self, step: int, rows: slice = ALL_ROWS) -> Batch:
        epoch, position = divmod(int(step), self.steps_per_epoch)
        example_orders, batch_order = self._orders(epoch)
        group, batch = map(int, _locate(self._first_batch, batch_order[position]))
        order = example_orders[group].__getitem__
        return _nth_batch(self._groups[group], order, batch, self._used[group], range(self.batch_size)[rows])

    def _epoch_orders(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Shuffle each group's examples, and order the batches so that each group is spread over the epoch."""
        times = [(np.arange(count) + 0.5) / max(count, 1) for count in np.diff(self._first_batch)]
        return self._example_orders(epoch), np.argsort(np.concatenate(times), kind="stable")

    def _example_orders(self, epoch: int) -> list[np.ndarray]:
        generator = _generator(self._seed, epoch)
        return [generator.permutation(len(group)) for group in self._groups]


def mean_targets(examples: Examples) -> float:
    """Estimate how many tokens of a row carry a loss, from up to 256 rows from all over `examples`."""
    indices = np.unique(np.linspace(0, len(examples) - 1, 256).astype(np.int64))
    return np.count_nonzero(examples.take(indices).targets != IGNORE) / len(indices)


def has_few_targets(examples: Examples) -> bool:
    """Say whether prompts and padding are so much of `examples` that the head should skip them."""
    groups = [group for group in length_groups(examples) if len(group) and not isinstance(group, TextRows)]
    targets = sum(len(group) * mean_targets(group) for group in groups)
    return 0 < targets <= FEW_TARGETS * sum(len(group) * group.length for group in groups)


def random_rows(tokens: np.ndarray, block_size: int, batch_size: int, seed: int) -> BatchSource:
    """Return a source of full rows that start at uniformly random offsets in `tokens` [n]."""
    if len(tokens) <= block_size:
        raise ValueError(f"{len(tokens)} tokens do not fill a context of {block_size}; lower `block_size`")

    def source(step: int, rows: slice = ALL_ROWS) -> Batch:
        starts = _generator(seed, int(step)).integers(len(tokens) - block_size, size=batch_size)
        return _read_rows(tokens, starts[rows], len(tokens), block_size)

    return source


def in_order(examples: Examples, batch_size: int, rows: slice = ALL_ROWS) -> Iterator[Batch]:
    """Yield every example once. The last batch of each length is filled with rows that carry no loss."""
    for group, used in zip(length_groups(examples), used_rows(examples, batch_size), strict=True):
        for batch in range(-(-len(group) // used)):
            yield _nth_batch(group, np.asarray, batch, used, range(batch_size)[rows])


def prefetch(iterable: Iterable[Item], depth: int = 2) -> Generator[Item, None, None]:
    """Yield the items that a thread makes up to `depth` ahead. Its errors are raised here, and `close()` stops it."""
    items, end = iter(iterable), object()
    thread = ThreadPoolExecutor(1, "jsparse-prefetch")
    try:
        ahead: deque[Future[Any]] = deque(thread.submit(next, items, end) for _ in range(depth))
        while (item := ahead.popleft().result()) is not end:
            ahead.append(thread.submit(next, items, end))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)


def row_length(tokens: int, block_size: int) -> int:
    """Round `tokens` up to one of a few row lengths, so that few are compiled, but not past `block_size`."""
    return min(-(-tokens // LENGTH_MULTIPLE) * LENGTH_MULTIPLE, block_size)


def _generator(seed: int, counter: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed % 2**64, spawn_key=(counter,)))


def _locate(first_row: np.ndarray, indices: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the group of each of `indices` [n] and its index there. Groups begin at `first_row` [groups + 1]."""
    rows = np.asarray(indices, np.int64)
    group = np.searchsorted(first_row, rows, side="right") - 1
    return group, rows - first_row[group]


def _read_rows(
    tokens: np.ndarray | Spliced, starts: np.ndarray, stops: ArrayLike, block_size: int, vocab_size: int = 2**31
) -> Batch:
    """Return one row for each of `starts` [rows], padded from `stops` ([rows] or one for all) on."""
    positions = starts[:, None] + np.arange(block_size + 1)
    inside = positions < np.reshape(stops, (-1, 1))
    ids = np.full(positions.shape, IGNORE, np.int64)
    ids[inside] = tokens[positions[inside]]
    ids[(ids < 0) | (ids >= vocab_size)] = IGNORE
    return Batch(np.maximum(ids[:, :-1], 0).astype(np.int32), ids[:, 1:].astype(np.int32))


def _batch_counts(examples: Examples, batch_size: int) -> list[int]:
    groups = zip(length_groups(examples), used_rows(examples, batch_size), strict=True)
    return [-(-len(group) // used) for group, used in groups]


def widened(batch: Any, length: int) -> Any:
    """Return `batch` with rows of `length`. What is added carries no loss, and belongs to a row's last segment."""
    padding = (0, 0), (0, length - batch.inputs.shape[1])
    wider = batch._make(np.pad(part, padding, "edge") for part in batch)
    return wider._replace(
        inputs=np.pad(batch.inputs, padding), targets=np.pad(batch.targets, padding, constant_values=IGNORE)
    )


def _nth_batch(
    examples: Examples, order: Callable[[np.ndarray], np.ndarray], batch: int, used: int, rows: range
) -> Batch:
    """Read `rows` of one batch, whose first `used` hold examples. `order` maps positions in the epoch to examples."""
    positions = batch * used + np.arange(rows.start, rows.stop, rows.step)
    real = positions < min((batch + 1) * used, len(examples))
    found = examples.take(order(positions[real]))
    padding = (0, int(np.count_nonzero(~real))), (0, 0)
    return found._make(
        np.pad(part.astype(np.int32), padding, constant_values=IGNORE if name == "targets" else 0)
        for name, part in found._asdict().items()
    )
