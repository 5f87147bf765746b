"""Which of a record's fields means what."""

import math
from collections.abc import Mapping
from typing import Any

from jsparse.config.data import FIELDS, RECORD_FORMS, SourceConfig

_DECIDING = {name for form in RECORD_FORMS for name in form}


class Columns:
    """Matches known names, and those of `columns` and `text_field`, in any letter case and with any blanks."""

    def __init__(self, config: SourceConfig) -> None:
        self.text_field, self.objective = config.text_field, config.objective
        self.chosen = config.renamed | ({} if config.text_field == "text" else {config.text_field: "text"})
        """The user's names, each with the field that it stands for."""
        self.unseen = dict.fromkeys(self.chosen)
        """The user's names that no record has had so far."""
        self._ignored = set(map(folded, config.ignore_fields))
        self._spellings = {folded(name): name for name in (*FIELDS, *self.chosen) if folded(name) not in self._ignored}
        self.decides_form = bool(_DECIDING.intersection(self.chosen.values()))
        """Whether the user has said which form the records have."""

    def meaning(self, name: str) -> str | None:
        known = self._spelling(name)
        return self.chosen.get(known, known) if known else None

    def decides(self, name: str) -> bool:
        """Tell whether a table with this column holds records."""
        return self.meaning(name) in {*_DECIDING, "chosen"} - {"output"}

    def split(self, record: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Return the known fields, nulls included, and the names of the other fields that hold something.

        A chosen name decides the kind of record, so the fields that would make it another kind are among the others.
        """
        spellings = {name: self._spelling(name) for name in record}
        names = {known: name for name, known in spellings.items() if known}
        names |= {known: known for known in names if known in record}
        chosen = {self.chosen[known]: names.pop(known) for known in self.chosen if known in names}
        for known in [known for known in self.unseen if self.chosen[known] in chosen]:
            del self.unseen[known]
        wanted = chosen.keys() & _DECIDING
        if self.text_field != "text":
            wanted.add("text")
        if wanted:
            rivals = _DECIDING.difference(*(form for form in RECORD_FORMS if wanted.intersection(form)))
            names = {known: name for known, name in names.items() if known not in rivals | wanted}
        names |= chosen
        others = [name for name in record if name not in names.values() and is_filled(record[name])]
        others = [name for name in others if folded(name) not in self._ignored]
        return {known: None if _is_nan(record[name]) else record[name] for known, name in names.items()}, others

    def _spelling(self, name: str) -> str | None:
        return name if name in self.chosen else self._spellings.get(folded(name))


def is_filled(value: Any) -> bool:
    return value not in (None, "", [], {}) and not _is_nan(value)


def _is_nan(value: Any) -> bool:
    # Data frames mark an empty cell in this way.
    return isinstance(value, float) and math.isnan(value)


def folded(name: str) -> str:
    """Return a field's name in lower case, with underscores for blanks."""
    return "_".join(name.lstrip("\ufeff").casefold().split())
