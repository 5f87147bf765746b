"""Which tokens are held out for validation, and keeping those out of training."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jsparse.data.token_files import TokenFile

SHORTEST_TAIL = 32
"""A document gives its end for validation only if that has this many tokens."""

_BLOCK = 1 << 14


@dataclass(frozen=True)
class Part:
    """The tokens of `file` that lie in `spans`: int64 [k, 2], each a start and a stop, in ascending order."""

    file: TokenFile
    spans: np.ndarray

    @classmethod
    def whole(cls, file: TokenFile) -> "Part":
        return cls(file, np.array([[0, len(file.tokens)]]))

    @property
    def token_count(self) -> int:
        return int(np.diff(self.spans).sum())

    def holds(self, places: np.ndarray) -> np.ndarray:
        """For each of `places` [n], whether the token there is in this part."""
        return np.searchsorted(self.spans.ravel(), places, side="right") % 2 == 1

    def rest(self) -> "Part":
        """The other tokens of the file."""
        return _part(self.file, np.concatenate([[0], self.spans.ravel(), [len(self.file.tokens)]]).reshape(-1, 2))


def record_bounds(file: TokenFile, end_of_text: int | None) -> np.ndarray:
    """Where each of the user's records begins, and where the last ends. Bare ids may be far too many to search."""
    if file.source is None:
        return np.array([0, len(file.tokens)])
    return file.bounds(end_of_text) if file.records is None else np.asarray(file.records)


def tail(file: TokenFile, fraction: float) -> Part:
    """The last `fraction` of the tokens. Records stay whole, and a lone token is not held out."""
    count = int(fraction * len(file.tokens))
    cut = len(file.tokens) - (count if count > 1 else 0)
    if file.offsets is not None:
        starts = file.offsets if file.records is None else file.records
        cut = starts[np.searchsorted(starts, cut)]
    return _part(file, np.array([[cut, len(file.tokens)]]))


def drawn(files: Sequence[TokenFile], fraction: float, end_of_text: int | None) -> list[Part]:
    """A `fraction` of the records, chosen by a hash of their tokens, so that equal records stay together.

    Each of the user's files gives its share, rounded down where it can be, so a small one trains whole. A document
    that is longer than all that is to be held out gives its end instead, and so does the only one.
    """
    if not fraction:
        return [Part.whole(file).rest() for file in files]
    budget = fraction * sum(len(file.tokens) for file in files)
    wholes, tails, hashes, origins = [], [], [], []
    for number, file in enumerate(files):
        spans = _record_spans(file, end_of_text)
        lengths = spans[:, 1] - spans[:, 0]
        ends = (fraction * lengths).astype(np.int64)
        is_long = (len(spans) == 1) | ((lengths > budget) & (ends >= SHORTEST_TAIL))
        is_long &= file.offsets is None
        tails.append(np.stack([spans[:, 1] - ends, spans[:, 1]], 1)[is_long & (ends > 1)])
        wholes.append(spans := spans[~is_long & (lengths > 1)])
        hashes.append(_hashes(file, spans))
        origins.append(np.searchsorted(file.file_starts, spans[:, 0], side="right") * len(files) + number)
    chosen = _choose(np.concatenate(hashes), np.concatenate(origins), fraction)
    return [
        _part(file, np.concatenate([spans[np.isin(own, chosen)], ends]))
        for file, spans, own, ends in zip(files, wholes, hashes, tails, strict=True)
    ]


def without_shared(files: Sequence[TokenFile], others: Sequence[TokenFile], end_of_text: int | None) -> list[Part]:
    """`files` without the records whose very tokens are also a record of `others`."""
    spans = [_record_spans(file, end_of_text) for file in files]
    other_spans = [_record_spans(file, end_of_text) for file in others]
    lengths = np.intersect1d(np.diff(np.concatenate(spans)), np.diff(np.concatenate(other_spans)))

    def candidates(found: np.ndarray) -> np.ndarray:
        return found[np.isin(found[:, 1] - found[:, 0], lengths)]

    known = np.concatenate([_hashes(file, candidates(found)) for file, found in zip(others, other_spans, strict=True)])
    return [
        _part(file, found[np.isin(_hashes(file, found), known)]).rest()
        for file, found in zip(files, map(candidates, spans), strict=True)
    ]


def count_records(parts: Sequence[Part], end_of_text: int | None) -> int:
    """The records that begin in `parts`."""
    return sum(int(part.holds(record_bounds(part.file, end_of_text)[:-1]).sum()) for part in parts)


def _choose(hashes: np.ndarray, origins: np.ndarray, fraction: float) -> np.ndarray:
    """A `fraction` of the distinct `hashes`: the lowest of each origin, in proportion to its size."""
    distinct, first = np.unique(hashes, return_index=True)
    order = np.argsort(origins[first], kind="stable")
    distinct, origins = distinct[order], origins[first][order]
    start, stop = (np.searchsorted(origins, origins, side=side) for side in ("left", "right"))
    share_with_it = (np.arange(len(distinct)) - start + 1) / (stop - start)
    return distinct[np.lexsort((distinct, share_with_it))[: int(round(fraction * len(distinct), 6))]]


def _record_spans(file: TokenFile, end_of_text: int | None) -> np.ndarray:
    bounds = record_bounds(file, end_of_text)
    return np.stack([bounds[:-1], bounds[1:]], 1)


def _hashes(file: TokenFile, spans: np.ndarray) -> np.ndarray:
    tokens, hashes = np.asarray(file.tokens), np.empty(len(spans), "<u8")
    for first in range(0, len(spans), _BLOCK):
        block = spans[first : first + _BLOCK].tolist()
        digests = (hashlib.blake2b(tokens[start:stop].data, digest_size=8).digest() for start, stop in block)
        hashes[first : first + _BLOCK] = np.frombuffer(b"".join(digests), hashes.dtype)
    return hashes


def _part(file: TokenFile, spans: np.ndarray) -> Part:
    """The part of `spans`, which may be empty and in any order."""
    spans = spans[spans[:, 0] < spans[:, 1]]
    return Part(file, spans[np.argsort(spans[:, 0])].astype(np.int64))
