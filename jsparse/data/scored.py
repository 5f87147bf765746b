"""Rows for the objectives that need to know which sample each token is from: DPO, KTO and a user's own loss."""

import itertools
import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jsparse.config.data import PREFERENCES
from jsparse.data import in_memory
from jsparse.data.batches import IGNORE, Examples, NumberedBatch, Records, first_answers, last_answers
from jsparse.data.tokens.token_files import TokenFile


def objective_of(files: Sequence[TokenFile], asked: str, name: str) -> str:
    """Return the objective that `files` were read for, which must be the `asked` one. `name` is that of the data."""
    found, label = {file.objective for file in files}, in_memory.label(name, "`data` ")
    if len(found) > 1:
        raise ValueError(
            f"some of the files that go with {label} hold preferences, and others do not or hold another kind; "
            "give data and validation data of one kind, or train on the chosen answers with `objective` sft"
        )
    (own,) = found
    if own is None and asked in PREFERENCES:
        fields = "'chosen' and 'rejected'" if asked == "dpo" else "an answer and its 'label'"
        raise ValueError(f"`objective` {asked} needs records with {fields}, and {label} has none; leave it out")
    if own is not None and asked not in ("auto", own):
        raise ValueError(f"{label} was prepared for `objective` {own}; give the records themselves, or that objective")
    return own or ("custom" if asked == "custom" else "sft")


def sample_starts(batch: NumberedBatch) -> np.ndarray:
    """Mark `[rows, length]` where a sample or the padding begins."""
    return (np.diff(batch.numbers, prepend=-1) != 0) | (np.diff(batch.segment_ids, prepend=-1) != 0)


class Sample(NamedTuple):
    """Ids up to the last one that carries a loss, and for each whether it does."""

    ids: np.ndarray  # [n]
    answers: np.ndarray  # bool [n]

    def write(self, inputs: np.ndarray, targets: np.ndarray, start: int) -> None:
        """Write the sample into one row of a batch."""
        place = slice(start, start + len(self.ids) - 1)
        inputs[place], targets[place] = self.ids[:-1], np.where(self.answers[1:], self.ids[1:], IGNORE)


class ScoredRecords(Records):
    """The samples of a file, which have the numbers from `first` on. The two of a pair share a row.

    An answer that is judged as a whole is never cut, so a record with one that passes `block_size` takes no row.
    """

    def __init__(self, file: TokenFile, first: int, block_size: int) -> None:
        assert file.offsets is not None
        assert file.answers is not None
        super().__init__(file.tokens, file.offsets, file.answers, block_size)
        self.first = first
        self._in_record = 2 if file.objective == "dpo" else 1
        """The samples in a record."""
        limit = sys.maxsize if file.objective else block_size
        self._lengths = last_answers(self.offsets, self.answers, limit)
        """Each sample's tokens up to its last target."""
        self._room = self._lengths
        """Each sample's tokens in its row. Under KTO its mismatched sample must fit there too."""
        if file.objective == "kto":
            self._prompts = first_answers(self.offsets, self.answers)
            self._partners = self._earlier_samples()
            mismatched = self._prompts + (self._lengths - self._prompts)[self._partners]
            self._room = np.maximum(self._lengths, np.minimum(mismatched, block_size))
        sample_fits = (self._lengths > 0) & (self._room <= block_size)
        record_fits = sample_fits.reshape(-1, self._in_record).all(axis=1)
        self._kept = self._in_record * np.flatnonzero(record_fits)
        self.lengths = self._room.reshape(-1, self._in_record).sum(axis=1)[record_fits]

    def take(self, indices: ArrayLike) -> NumberedBatch:  # type: ignore[override]
        firsts = self._kept[np.asarray(indices, np.int64)]
        batch = NumberedBatch(*(np.full((len(firsts), self.length), fill, np.int32) for fill in (0, IGNORE, 0, 0)))
        for row, first in enumerate(firsts):
            start = 0
            for index in range(first, first + self._in_record):
                self._sample(index).write(batch.inputs[row], batch.targets[row], start)
                batch.numbers[row, start : start + self._room[index]] = self.first + index
                start += self._room[index]
        return batch

    def mismatched(self, index: int) -> Sample:
        """Return a sample's prompt with the answer of another. Its row has room for that, up to `block_size`."""
        partner = self._partners[index]
        parts = zip(self._sample(index), self._sample(partner), strict=True)
        joined = (np.append(own[: self._prompts[index]], other[self._prompts[partner] :]) for own, other in parts)
        return Sample(*(array[: self._room[index] + 1] for array in joined))

    def _sample(self, index: int) -> Sample:
        place = slice(self.offsets[index], self.offsets[index] + self._lengths[index] + 1)
        return Sample(self.tokens[place], self.answers[place] > 0)

    def _earlier_samples(self) -> np.ndarray:
        """Return for each sample an earlier one, wrapping around at the file's start.

        Neighbours with the same prompt step back by their number, so that none gets an answer to its own prompt.
        """
        starts, tokens = self.offsets[:-1], np.asarray(self.tokens)
        prompts = (tokens[start:stop].tobytes() for start, stop in zip(starts, starts + self._prompts, strict=True))
        sizes = [len(list(run)) for _, run in itertools.groupby(prompts)]
        return (np.arange(len(starts)) - np.repeat(sizes, sizes)) % len(starts)


class Unnumbered:
    """Text or token lists as batches of the same type. Their tokens have the number 0."""

    def __init__(self, examples: Examples) -> None:
        self._examples, self.length = examples, examples.length

    def __len__(self) -> int:
        return len(self._examples)

    @property
    def lengths(self) -> np.ndarray:
        return self._examples.lengths

    def take(self, indices: ArrayLike) -> NumberedBatch:
        inputs, targets = self._examples.take(indices)
        return NumberedBatch(inputs, targets, np.zeros_like(inputs), np.zeros_like(inputs))


class SampleTable:
    """The samples of all `files` that hold instructions, numbered from 1."""

    def __init__(self, files: Sequence[TokenFile], block_size: int) -> None:
        distinct = {file.checksum: file for file in files}
        self.records: dict[str, ScoredRecords] = {}
        """Each file's rows, by its checksum."""
        self.size = 1
        for checksum, file in distinct.items():
            if file.offsets is not None and file.answers is not None:
                self.records[checksum] = ScoredRecords(file, self.size, block_size)
                self.size += len(file.offsets) - 1
        self.fields = _shared_fields(list(distinct.values()))
        """The numeric fields that every sample has, each `[size]`."""

    def mismatched(self, number: int) -> Sample:
        records = next(records for records in reversed(self.records.values()) if records.first <= number)
        return records.mismatched(number - records.first)


def _shared_fields(files: Sequence[TokenFile]) -> dict[str, np.ndarray]:
    """Join each field that is a number in all samples of `files`, behind a zero for the padding."""
    fields = {}
    for name in files[0].fields:
        if all(name in file.fields and np.isfinite(file.fields[name]).all() for file in files):
            fields[name] = np.concatenate([[0], *(file.fields[name] for file in files)]).astype(np.float32)
    return fields
