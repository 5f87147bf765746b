"""From parts of token files to rows, which are as long as their records need."""

import itertools
from collections.abc import Sequence

import numpy as np

from jsparse.data.batches import Examples, Joined, LengthGroups, Records, Samples, Spliced, TextRows, row_length
from jsparse.data.held_out import Part
from jsparse.data.scored import SampleTable, Unnumbered
from jsparse.data.tokens.token_files import TokenFile

GROUP_RATIO = 4
"""How much longer the rows of one group may be than those of the group before. Each length is compiled anew."""


class Rows:
    """The rows of `files`, of up to `block_size` tokens.

    Text, token lists and the instructions that fit get rows of up to `short_block_size`. If the longer instructions
    are a minority, they form groups of their own, so that the others are not padded to their length.

    Under any `objective` but sft the rows number their samples, and those of DPO hold two, so may be twice as long.
    """

    def __init__(
        self,
        files: Sequence[TokenFile],
        block_size: int,
        short_block_size: int,
        vocab_size: int,
        objective: str = "sft",
    ) -> None:
        self._vocab_size, self._budget = vocab_size, min(short_block_size, block_size)
        self.samples = None if objective == "sft" else SampleTable(files, block_size)
        self._records: dict[str, Records] = {} if self.samples is None else dict(self.samples.records)
        text_needs = []
        for file in files:
            if file.offsets is None:
                text_needs.append(self._budget)
            elif file.answers is None:
                text_needs.append(min(int(np.diff(file.offsets).max(initial=0)) - 1, self._budget))
            elif self.samples is None:
                self._records[file.checksum] = Records(file.tokens, file.offsets, file.answers, block_size)
        needs = np.concatenate([text_needs, *(records.lengths for records in self._records.values())])
        longest = 2 * block_size if objective == "dpo" else block_size
        self.lengths = _group_lengths(needs, self._budget, longest, has_text=bool(text_needs))
        """The length of each group's rows, ascending."""

    def of(self, parts: Sequence[Part]) -> Examples:
        groups = []
        for shorter, length in itertools.pairwise([0, *self.lengths]):
            members = [part for part in parts if not shorter or part.file.answers is not None]
            found = [self._of_part(part, shorter, length) for part in members]
            groups.append(found[0] if len(found) == 1 else Joined(found))
        if len(groups) == 1:
            return groups[0]
        return LengthGroups([group for group in groups if group.length], self._budget)

    def _of_part(self, part: Part, shorter: int, length: int) -> Examples:
        file = part.file
        if file.offsets is None:
            tokens = file.tokens[slice(*part.spans[0])] if len(part.spans) == 1 else Spliced(file.tokens, part.spans)
            rows: Examples = TextRows(tokens, length)
        elif file.answers is None:
            rows = Samples(file.tokens, file.offsets, length, self._vocab_size).only(part.holds(file.offsets[:-1]))
        else:
            return self._records[file.checksum].only(part.holds(file.offsets[:-1]), shorter, length)
        return rows if self.samples is None else Unnumbered(rows)


def _group_lengths(needs: np.ndarray, limit: int, block_size: int, *, has_text: bool) -> list[int]:
    """Group examples that need rows of `needs` [n]. A limit makes a group if half of the examples that are left fit."""
    needs = needs if len(needs) else np.ones(1)
    lengths: list[int] = []
    while len(needs):
        fit = needs <= limit
        if 2 * np.count_nonzero(fit) >= len(needs) or (has_text and not lengths):
            lengths.append(row_length(max(int(needs[fit].max()), 1), limit))
            needs = needs[~fit]
        limit = min(GROUP_RATIO * limit, block_size)
    return lengths
