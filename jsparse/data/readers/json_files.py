"""The records of a JSON file: one on each line, or the items of an array."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jsparse.data.in_memory import is_copy, label
from jsparse.data.readers.decoding import check_length, read_lines, read_text
from jsparse.data.records.values import VerbatimFloat

# An array of records, or an indented object. A line of token ids is neither.
_NOT_LINES = re.compile(r'\s*(\[\s*[{["]|\{[ \t]*\n)')
# In JSON Lines, a line that holds a list of texts is one record, and not the array of all.
_LIST_OF_TEXTS = re.compile(r'\s*\[[ \t]*".*\][ \t]*(\n|$)')
_LIKE_RECORDS = re.compile(
    r'\s*(\[|\{.*\}\s*\n\{|\{(?s:.*?)"(text|messages|conversations|prompt|instruction)"\s*:\s*["[])'
)
_DECODER = json.JSONDecoder(parse_float=VerbatimFloat)
_GAP = re.compile(r"[\s,\ufeff]*")
_LONGEST_WORD = 16  # An error this near the end of a piece may be a word, number or escape that the next completes.


def read(path: Path, encoding: str | None, *_: object) -> Iterator[tuple[str, Any]]:
    copy = is_copy(path)
    where = f"{label(path)}, {'record' if copy else 'line'}"
    pieces, head = read_text(path, None if copy else encoding), ""
    for piece in pieces:
        head += piece
        if len(head.strip()) >= 1024:
            break
    is_array = bool(_NOT_LINES.match(head))
    if listed := _LIST_OF_TEXTS.match(head):
        is_array = ".json" in map(str.lower, path.suffixes[-2:]) and not head[listed.end() :].lstrip().startswith("[")
    return (_items if is_array else _lines)(itertools.chain([head], pieces), where)


def may_hold_records(path: Path) -> bool:
    """Tell whether a file begins with an array, with objects on two lines, or with one that has a record's field."""
    if not path.is_file():
        return False
    try:
        return bool(_LIKE_RECORDS.match(next(read_text(path), "")))
    except ValueError:  # It needs an `encoding`, or its reader will say what is wrong.
        return True


def _lines(pieces: Iterator[str], where: str) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_lines(pieces, where), 1):
        if line := line.removeprefix("\ufeff").strip():  # Files joined by `cat` keep their marks.
            try:
                value = _DECODER.decode(line)
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("line 1 column", "column").partition(" (char")[0]
                value = ValueError(f"it is not JSON ({cause}); write one whole record on each line")
            yield f"{where} {number}", value


def _items(pieces: Iterator[str], where: str) -> Iterator[tuple[str, Any]]:
    """Yield the items of the arrays at the top level, and the other values there. Only one is held at a time."""
    decode = _DECODER.raw_decode
    text, at, line, number, inside, ended = "", 0, 1, 0, False, False
    while True:
        start = _GAP.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text.startswith("]" if inside else "[", at):
            at, inside = at + 1, not inside
            continue
        if ended and at == len(text) and not inside:
            return
        try:
            value, end = decode(text, at)
        except json.JSONDecodeError as error:
            if ended or (error.pos < len(text) - _LONGEST_WORD and not error.msg.startswith("Unterminated")):
                cause = "the array is cut off" if at == len(text) else error.msg.removesuffix(" at")
                line += text.count("\n", at, error.pos)
                raise ValueError(f"{where} {line} is not JSON ({cause}); mend the file") from None
            check_length(len(text) - at, f"{where} {line}")
            more = "".join(itertools.islice(pieces, 1 + (len(text) - at >> 18)))  # A long record doubles each time.
            text, at, ended = text[at:] + more, 0, not more
            continue
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where} {line} is not JSON ({error}); mend the file") from None
        number += 1
        yield f"{where} {line}, record {number}", value
        line, at = line + text.count("\n", at, end), end
