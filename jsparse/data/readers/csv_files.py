"""The rows of a CSV or TSV file, as people and spreadsheets save it. Every cell is text."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jsparse.data.readers import decoding
from jsparse.data.records.columns import Columns
from jsparse.data.report import Report

HEADER_LINES = 20
"""How far down the header may stand, under titles and empty rows."""

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # With one column, a spreadsheet leaves the other delimiters unquoted.


def read(path: Path, encoding: str | None, columns: Columns, report: Report) -> Iterator[tuple[str, Any]]:
    lines = (f"{line}\n" for line in decoding.read_lines(decoding.read_text(path, encoding), f"{path}, line"))
    head = list(itertools.islice(lines, HEADER_LINES))
    above, delimiter = _find_header(path, head, columns)
    titles = [line for line in head[:above] if line.strip(f'{_DELIMITERS}" \n') and not line.startswith("sep=")]
    if titles:
        report.remark(f"lines above the header of {path} skipped: {len(titles)}, such as {titles[0].strip()[:40]!r}")
    csv.field_size_limit(max(csv.field_size_limit(), decoding.MAX_RECORD_CHARACTERS))
    spaced = f"{delimiter} " in head[above]  # As in a file that was typed.
    rows = _rows(itertools.chain(head[above:], lines), path, above, delimiter, spaced=spaced)
    place, row = next(rows)
    header = _names(row)
    known = [name.casefold() for name in header if columns.meaning(name)]
    if twice := [name for name in known if known.count(name) > 1]:
        raise ValueError(f"{place} has the column {twice[0]!r} twice; rename or remove one")
    for place, row in rows:
        cells = _names(row)
        if len(cells) > len(header):
            mend = f"quote a cell with {delimiter!r}"
            yield place, ValueError(f"it has {len(cells)} cells, and the header {len(header)}; {mend}")
        elif cells and cells != header:  # Files joined by `cat` repeat their header.
            yield place, dict(itertools.zip_longest(header, row[: len(header)]))


def _rows(
    lines: Iterator[str], path: Path, above: int, delimiter: str, *, spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yield each row with its place, from the header on, which has `above` lines before it."""
    lines, raw_lines = itertools.tee(lines)
    rows, header_tabs = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), None
    while True:
        first = above + rows.line_num + 1
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:  # Where the next row begins is then unknown.
            raise ValueError(
                f"{path}, line {first} has a stray or unclosed quote ({error}); "
                "put the cell in quotes, and double those inside it"
            ) from None
        raw = list(itertools.islice(raw_lines, above + rows.line_num + 1 - first))
        if header_tabs is None:
            header_tabs = raw[0].count("\t") if delimiter == "\t" else 0
        if header_tabs and len(raw) > 1 and all(_is_whole_row(line, header_tabs) for line in raw if line.strip()):
            # The quotes are then the user's own: many programs quote nothing in a TSV file.
            for number, line in enumerate(raw, first):
                yield f"{path}, line {number}", line.removesuffix("\n").split("\t")
        else:
            if len(raw) > 1 or '""' in raw[0]:  # The file's writer does quote, so its quotes are trusted from here on.
                header_tabs = 0
            yield f"{path}, line {first}", row


def _is_whole_row(line: str, tabs: int) -> bool:
    """Tell whether a line inside a quoted cell reads as a row. Indented code and doubled quotes do not."""
    cells = line.removesuffix("\n").split("\t")
    return len(cells) == tabs + 1 and bool(cells[0].strip(' "')) and '""' not in line and line.count('"') < 2


def _find_header(path: Path, lines: Sequence[str], columns: Columns) -> tuple[int, str]:
    """Return the first line that has the most known columns, and the delimiter that parts them."""

    def score(number: int, delimiter: str) -> tuple[int, int, int]:
        cells = _cells(lines[number], delimiter)
        known = sum(map(columns.decides, cells))
        # Under a line that is as wide, and so no title, one known word is only a cell of another table.
        above = (_cells(line, other) for line in lines[:number] for other in _DELIMITERS if not line.startswith("sep="))
        is_cell = known == 1 and any(len(row) >= max(len(cells), 2) for row in above)
        return known - is_cell, -number, lines[number].count(delimiter)

    best = max(itertools.product(range(len(lines)), _NO_DELIMITER + _DELIMITERS), key=lambda pair: score(*pair))
    if score(*best)[0]:
        return best
    first = next((line.strip() for line in lines if line.strip()), "")
    mend = "name its columns, as in `columns` instruction=question output=answer or `columns` text=body"
    if columns.chosen:
        mend = "give `columns` or `text_field` names that it has"
    raise ValueError(f"{path} has no known column in its header, {first[:80]!r}; {mend}")


def _cells(line: str, delimiter: str) -> list[str]:
    return _names(next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), []))


def _names(row: Sequence[str]) -> list[str]:
    """Return the cells without blanks around them, and without empty ones at the end."""
    cells = [cell.strip().lstrip("\ufeff") for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
