"""What reading some data skipped or passed over, gathered into notes."""

import collections
import re
from collections.abc import Iterable

MAX_LISTED = 50

# Names that only tell records apart, or say where they came from.
_BOOKKEEPING = re.compile(r"(?i)|(.*[_ ])?(id|uuid|idx|index)|source|url|license|meta(data)?|__index_.*|unnamed: \d+")


class Ambiguous(ValueError):
    """Data that has two readings. Only the user can choose, so `skip_bad_records` does not pass over it."""


class Report:
    """Its size does not grow with the data. `counts` are by the words of their note."""

    def __init__(self, *, skip_bad_records: bool | None = None) -> None:
        """`None` is for a caller that has no such setting."""
        self.counts: collections.Counter[str] = collections.Counter()
        self.bad: list[str] = []
        self._skips, self._bad_count = skip_bad_records, 0
        self._unused: dict[str, bool] = {}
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

    def unused(self, names: Iterable[str], where: str = "") -> None:
        """Fields that had no effect on the tokens: a record's own, or those that stand `where` within it."""
        for name in names:
            if len(self._unused) < MAX_LISTED and not _BOOKKEEPING.fullmatch(name):
                self._unused[f"{name[:40]!r}{where}"] = not where

    def remark(self, note: str) -> None:
        if len(self._remarks) < MAX_LISTED:
            self._remarks[note] = None

    def notes(self) -> list[str]:
        notes = [*self._remarks, *(f"{what}: {count:,}" for what, count in self.counts.items() if count)]
        if self._unused:
            mend = "; `columns` gives a field a meaning" if any(self._unused.values()) else ""
            notes.append(f"fields that are not used: {', '.join(self._unused)}{mend}")
        if self.bad:
            listed = f", of which the first {MAX_LISTED} follow" if self._bad_count > MAX_LISTED else ""
            notes += [f"bad records skipped: {self._bad_count:,}{listed}", *(f"skipped {bad}" for bad in self.bad)]
        return [note.encode(errors="backslashreplace").decode() for note in notes]  # A file's name may not be text.
