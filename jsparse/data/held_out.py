"""Which tokens are held out for validation, and keeping those out of training."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jsparse.data.batches import first_answers
from jsparse.data.tokens.token_files import TokenFile

SHORTEST_TAIL = 32
"""A document gives its end for validation only if that has this many tokens."""

_BLOCK = 1 << 14
_NEVER_DRAWN = 0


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

    def holds(self, positions: np.ndarray) -> np.ndarray:
        """Tell for each of `positions` [n] whether the token there is in this part."""
        return np.searchsorted(self.spans.ravel(), positions, side="right") % 2 == 1

    def rest(self) -> "Part":
        """Return the other tokens of the file."""
        return _part(self.file, np.concatenate([[0], self.spans.ravel(), [len(self.file.tokens)]]).reshape(-1, 2))


def record_bounds(file: TokenFile, end_of_text: int | None) -> np.ndarray:
    """Return the bounds [records + 1] of the user's records. Bare ids count as one, being too many to search."""
    if file.source is None:
        return np.array([0, len(file.tokens)])
    return file.bounds(end_of_text) if file.records is None else np.asarray(file.records)


def tail(file: TokenFile, fraction: float) -> Part:
    """Return the last `fraction` of the tokens. Records stay whole, and a lone token is not held out."""
    count = int(fraction * len(file.tokens))
    cut = len(file.tokens) - (count if count > 1 else 0)
    if file.offsets is not None:
        starts = file.offsets if file.records is None else file.records
        cut = starts[np.searchsorted(starts, cut)]
    return _part(file, np.array([[cut, len(file.tokens)]]))


def drawn(files: Sequence[TokenFile], fraction: float, end_of_text: int | None) -> list[Part]:
    """Draw a `fraction` of the records by a hash of their tokens, so that equal records stay together.

    Each of the user's files gives its share, rounded down where it can be, so a small one trains whole. A document
    that is longer than all that is to be held out gives its end instead, and so does the only one. Preferences
    are drawn by their prompts, since the same answers often come back in several records.
    """
    if not fraction:
        return [Part.whole(file).rest() for file in files]
    budget = fraction * sum(len(file.tokens) for file in files)
    spans = [_record_spans(file, end_of_text) for file in files]
    ends, hashes = [], []
    for file, found in zip(files, spans, strict=True):
        is_long = _is_long(found, fraction, budget) if file.offsets is None else np.zeros(len(found), bool)
        stops, counts = found[is_long, 1], (fraction * np.diff(found[is_long])[:, 0]).astype(np.int64)
        ends.append(np.stack([stops - counts, stops], 1)[counts > 1])
        hashes.append(np.zeros(len(found), "<u8") if is_long.all() else _hashes(file, _prompts(file, found)))
        hashes[-1][is_long | (found[:, 1] - found[:, 0] < 2)] = _NEVER_DRAWN
    by_source = [
        of_source
        for file, found, own in zip(files, spans, hashes, strict=True)
        for of_source in np.split(own, np.searchsorted(found[:, 0], file.file_starts[1:]))
    ]
    chosen = _choose(by_source, fraction)
    return [
        _part(file, np.concatenate([found[_among(own, chosen)], own_ends]))
        for file, found, own, own_ends in zip(files, spans, hashes, ends, strict=True)
    ]


def without_shared(parts: Sequence[Part], others: Sequence[Part], end_of_text: int | None) -> list[Part]:
    """Return `parts` without the records whose very tokens are also a record of `others`."""

    def whole_records(part: Part) -> np.ndarray:
        found = _record_spans(part.file, end_of_text)
        return found[part.holds(found[:, 0]) & part.holds(found[:, 1] - 1)]

    spans, other_spans = list(map(whole_records, parts)), list(map(whole_records, others))
    lengths = np.intersect1d(np.diff(np.concatenate(spans)), np.diff(np.concatenate(other_spans)))

    def candidates(found: np.ndarray) -> np.ndarray:
        return found[np.isin(found[:, 1] - found[:, 0], lengths)]

    known = np.concatenate(
        [_hashes(part.file, candidates(found)) for part, found in zip(others, other_spans, strict=True)]
    )
    return [
        _part(part.file, np.concatenate([part.rest().spans, found[np.isin(_hashes(part.file, found), known)]])).rest()
        for part, found in zip(parts, map(candidates, spans), strict=True)
    ]


def count_records(parts: Sequence[Part], end_of_text: int | None) -> int:
    """Count the records that begin in `parts`."""
    return sum(int(part.holds(record_bounds(part.file, end_of_text)[:-1]).sum()) for part in parts)


def _is_long(spans: np.ndarray, fraction: float, budget: float) -> np.ndarray:
    """Tell for each document in `spans` [n, 2] whether it gives its end instead of being drawn whole."""
    lengths = spans[:, 1] - spans[:, 0]
    return (len(spans) == 1) | ((lengths > budget) & (fraction * lengths >= SHORTEST_TAIL))


def _choose(by_source: Sequence[np.ndarray], fraction: float) -> np.ndarray:
    """Return a `fraction` of the distinct hashes, ascending: the lowest of each source, in proportion to its size."""
    count = int(round(fraction * len(_distinct(np.concatenate(by_source))), 6))
    lowest, shares = [], []
    for hashes in map(_distinct, by_source):
        lowest.append(hashes[:count].copy())
        shares.append(np.arange(1, len(lowest[-1]) + 1) / max(len(hashes), 1))  # The share taken so far.
    candidates = np.concatenate(lowest)
    candidates = candidates[np.lexsort((candidates, np.concatenate(shares)))]
    _, first = np.unique(candidates, return_index=True)
    return np.sort(candidates[np.sort(first)[:count]])


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """Return the distinct `hashes` [n] that may be drawn, ascending."""
    hashes = np.sort(hashes)
    return hashes[(hashes != _NEVER_DRAWN) & np.append(True, hashes[1:] != hashes[:-1])[: len(hashes)]]


def _among(hashes: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Compute `np.isin(hashes, chosen)` for `chosen` in ascending order, in a fraction of its memory."""
    if not len(chosen):
        return np.zeros(len(hashes), bool)
    return chosen.take(np.searchsorted(chosen, hashes), mode="clip") == hashes


def _record_spans(file: TokenFile, end_of_text: int | None) -> np.ndarray:
    """Return each record's start and stop, as a view [records, 2]."""
    bounds = record_bounds(file, end_of_text)
    return sliding_window_view(bounds, 2) if len(bounds) > 1 else np.zeros((0, 2), np.int64)


def _prompts(file: TokenFile, spans: np.ndarray) -> np.ndarray:
    """Cut the `spans` [records, 2] of preferences before their answers. Those of other records stay whole."""
    if file.objective is None or file.answers is None:
        return spans
    starts = spans[:, 0]
    return np.stack([starts, starts + first_answers(np.append(starts, len(file.tokens)), file.answers)], 1)


def _hashes(file: TokenFile, spans: np.ndarray) -> np.ndarray:
    hashes = np.empty(len(spans), "<u8")
    for first in range(0, len(spans), _BLOCK):
        block, tokens = spans[first : first + _BLOCK].tolist(), file.mapped_anew()
        digests = (hashlib.blake2b(tokens[start:stop].data, digest_size=8).digest() for start, stop in block)
        hashes[first : first + _BLOCK] = np.frombuffer(b"".join(digests), hashes.dtype)
    return hashes


def _part(file: TokenFile, spans: np.ndarray) -> Part:
    """Return the part that `spans` [k, 2] cover. They may be empty and in any order."""
    spans = spans[spans[:, 0] < spans[:, 1]]
    return Part(file, spans[np.argsort(spans[:, 0])].astype(np.int64))
