"""The records of a JSON Lines file."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jsparse.data.copies import is_copy, label
from jsparse.data.decoding import read_text

MAX_RECORD_CHARACTERS = 1 << 28


def read(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """The place and the value of each line that is not blank."""
    copy = is_copy(path)
    where = f"{label(path)}, {'record' if copy else 'line'}"
    for number, line in enumerate(_lines(where, read_text(path, None if copy else encoding)), 1):
        if line := line.removeprefix("\ufeff").strip():  # Files joined by `cat` keep their marks.
            place = f"{where} {number}"
            yield place, _parse(line, place)


def _lines(where: str, pieces: Iterable[str]) -> Iterator[str]:
    """Lines end at a line feed only: JSON strings may hold the other characters at which `splitlines` cuts."""
    held: list[str] = []
    number, length = 1, 0
    for piece in pieces:
        first, *others = piece.split("\n")
        held.append(first)
        if (length := length + len(first)) > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{where} {number} passes {MAX_RECORD_CHARACTERS:,} characters; split the record")
        if others:
            yield "".join(held)
            yield from others[:-1]
            held, number, length = others[-1:], number + len(others), len(others[-1])
    yield "".join(held)


def _parse(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 column", "column").partition(" (char")[0]
        mend = " (jq -c '.[]' does that to an array)" if line.startswith("[") else ""
        raise ValueError(f"{place} is not JSON ({cause}); write one whole record on each line{mend}") from None
