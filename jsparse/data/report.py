"""What reading some data skipped or passed over, gathered into notes."""

import collections
import re
from collections.abc import Iterable, Mapping

MAX_LISTED = 50

# These names only tell records apart, or say where they came from.
_BOOKKEEPING = re.compile(r"(?i)|(.*[_ ])?(id|uuid|idx|index)|source|url|license|meta(data)?|__index_.*|unnamed: \d+")


def is_bookkeeping(name: str) -> bool:
    return _BOOKKEEPING.fullmatch(name) is not None


class Ambiguous(ValueError):
    """The data has two readings. Only the user can choose, so `skip_bad_records` does not pass over it."""


class Report:
    """Gathers the notes on some data, in a size that does not grow with it.

    `skip_bad_records` is `None` for a caller that has no such setting.
    """

    def __init__(self, *, skip_bad_records: bool | None = None) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        """Each count has the words of its note as its key."""
        self.unused: dict[str, bool] = {}
        """The fields that had no effect, each with whether `columns` could give it one."""
        self.bad: list[str] = []
        self._skips, self._bad_count = skip_bad_records, 0
        self._remarks: dict[str, None] = {}

    def reject(self, place: str, error: ValueError) -> None:
        """Stop at a bad record, or skip it."""
        if isinstance(error, Ambiguous):
            raise Ambiguous(f"{place}: {error}") from None
        if not self._skips:
            hint = "" if self._skips is None else " (`skip_bad_records` leaves such records out)"
            raise ValueError(f"{place}: {error}{hint}") from None
        self._bad_count += 1
        if len(self.bad) < MAX_LISTED:
            self.bad.append(f"{place}: {str(error).rpartition('; ')[0] or error}")

    def note_unused(self, names: Iterable[str], where: str = "") -> None:
        """Note fields that had no effect on the tokens: a record's own, or those that stand `where` within it."""
        for name in names:
            if len(self.unused) < MAX_LISTED and not is_bookkeeping(name):
                self.unused[f"{name[:40]!r}{where}"] = not where

    def add(self, counts: Mapping[str, int], unused: Mapping[str, bool]) -> None:
        """Add the `counts` and the `unused` fields of another report."""
        self.counts.update(counts)
        for name in unused:
            if len(self.unused) < MAX_LISTED:
                self.unused[name] = unused[name]

    def remark(self, note: str) -> None:
        if len(self._remarks) < MAX_LISTED:
            self._remarks[note] = None

    def notes(self) -> list[str]:
        notes = [*self._remarks, *(f"{what}: {count:,}" for what, count in self.counts.items() if count)]
        if self.unused:
            mend = "; `columns` gives a field a meaning" if any(self.unused.values()) else ""
            notes.append(f"fields that are not used: {', '.join(self.unused)}{mend}")
        if self.bad:
            listed = f", of which the first {MAX_LISTED} follow" if self._bad_count > MAX_LISTED else ""
            notes += [f"bad records skipped: {self._bad_count:,}{listed}", *(f"skipped {bad}" for bad in self.bad)]
        return [note.encode(errors="backslashreplace").decode() for note in notes]  # A file's name may not be text.
