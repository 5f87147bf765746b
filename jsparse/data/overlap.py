"""Validation records that are also among the training data."""

import collections
import hashlib
import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from jsparse.data.token_files import TokenFile


def count_shared(
    train: Sequence[TokenFile], validation: Sequence[TokenFile], end_of_text: int | None
) -> tuple[int, int]:
    """How many of the validation records have the very tokens of a training record, and how many there are."""
    held_out = collections.Counter(_records(validation, end_of_text))
    shared = held_out.keys() & _records(train, end_of_text, {length for length, _ in held_out}) if held_out else ()
    return sum(held_out[record] for record in shared), held_out.total()


def _records(
    files: Sequence[TokenFile], end_of_text: int | None, lengths: Collection[int] | None = None
) -> Iterator[tuple[int, bytes]]:
    """The length and the hash of each record, or of those with one of `lengths`."""
    for file in files:
        if file.source is None:  # Bare ids may be far too many to search at every start.
            continue
        tokens = np.asarray(file.tokens)
        for start, stop in itertools.pairwise(map(int, file.bounds(end_of_text))):
            if stop - start > 1 and (lengths is None or stop - start in lengths):
                yield stop - start, hashlib.sha256(tokens[start:stop].data).digest()
