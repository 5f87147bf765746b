"""Documents from plain text and JSON Lines, streamed."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jsparse.data import paths
from jsparse.data.decoding import read_text
from jsparse.data.instructions import Instruction, check_whole, parse_instruction, parse_tokens, shown

END_OF_TEXT = "<|endoftext|>"
TOKEN_FIELDS = ("tokens", "input_ids")
MAX_RECORD_CHARACTERS = 1 << 28

Kind = Literal["text", "token lists", "instructions"]


@dataclass(frozen=True)
class Document:
    """A text in pieces, to be used up before the next document is taken, a list of token ids, or an instruction."""

    place: str
    content: Iterator[str] | list[int] | Instruction

    @property
    def kind(self) -> Kind:
        if isinstance(self.content, Iterator):
            return "text"
        return "token lists" if isinstance(self.content, list) else "instructions"


def read_documents(
    path: str | os.PathLike[str], *, encoding: str | None = None, text_field: str = "text"
) -> Iterator[str]:
    """The documents of a file, folder or glob, one at a time.

    A plain text is one document, and so is a JSON Lines record. A literal `<|endoftext|>` parts documents, and blank
    ones are left out. `encoding` is that of files that are not UTF-8 and have no byte-order mark.
    """
    files, _ = paths.text_files(paths.expand([path], "path"))
    for document in DocumentReader(files, encoding, text_field):
        if not isinstance(document.content, Iterator):
            what = "token ids" if isinstance(document.content, list) else "an instruction"
            raise ValueError(f"{document.place} holds {what}, not text; give a file of text")
        yield "".join(document.content)


def holds_records(path: Path) -> bool:
    """Whether a file is read as JSON Lines. Many such files are named `.json`, but so is much that is not data."""
    return paths.suffix(path) in (*paths.RECORD_SUFFIXES, ".json")


class DocumentReader:
    """The documents of `files`. No plain text is ever whole in memory. `blank` counts the empty files and records."""

    def __init__(self, files: Sequence[Path], encoding: str | None, text_field: str) -> None:
        self.files, self.encoding, self.text_field = files, encoding, text_field
        self.blank = 0

    def __iter__(self) -> Iterator[Document]:
        for path in self.files:
            pieces = read_text(path, None if paths.is_copy(path) else self.encoding)
            if not holds_records(path):
                yield from self._texts(str(path), pieces)
                continue
            for number, line in enumerate(_lines(path, pieces), 1):
                if line := line.removeprefix("\ufeff").strip():  # Files joined by `cat` keep their marks.
                    place = _place(path, number)
                    content = _parse_record(line, place, self.text_field)
                    yield from self._texts(place, [content]) if isinstance(content, str) else [Document(place, content)]

    def _texts(self, place: str, pieces: Iterable[str]) -> Iterator[Document]:
        found = False
        for _, group in itertools.groupby(_number_pieces(pieces), key=lambda pair: pair[0]):
            rest, head = (piece for _, piece in group), []
            for piece in rest:
                head.append(piece)
                if not piece.isspace():
                    found = True
                    yield Document(place, itertools.chain(head, rest))
                    break
        self.blank += not found


def _number_pieces(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The text between the markers in non-empty pieces, each with the count of markers before it."""
    number, held = 0, ""
    for piece in pieces:
        *ended, last = (held + piece).split(END_OF_TEXT)
        start = last.rfind("<", -len(END_OF_TEXT))  # The next piece may complete a marker.
        last, held = (last, "") if start < 0 else (last[:start], last[start:])
        yield from ((i, text) for i, text in enumerate([*ended, last], number) if text)
        number += len(ended)
    if held:
        yield number, held


def _place(path: Path, number: int) -> str:
    return f"{paths.label(path)}, {'record' if paths.is_copy(path) else 'line'} {number}"


def _lines(path: Path, pieces: Iterable[str]) -> Iterator[str]:
    """Lines end at a line feed only: JSON strings may hold the other characters at which `splitlines` cuts."""
    held: list[str] = []
    number, length = 1, 0
    for piece in pieces:
        first, *others = piece.split("\n")
        held.append(first)
        if (length := length + len(first)) > MAX_RECORD_CHARACTERS:
            raise ValueError(f"{_place(path, number)} passes {MAX_RECORD_CHARACTERS:,} characters; split the record")
        if others:
            yield "".join(held)
            yield from others[:-1]
            held, number, length = others[-1:], number + len(others), len(others[-1])
    yield "".join(held)


def _parse_record(line: str, place: str, text_field: str) -> str | list[int] | Instruction:
    try:
        value: Any = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = str(error).replace("line 1 column", "column").partition(" (char")[0]
        mend = " (jq -c '.[]' does that to an array)" if line.startswith("[") else ""
        raise ValueError(f"{place} is not JSON ({cause}); write one whole record on each line{mend}") from None
    try:
        return _content(value, text_field)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _content(value: Any, text_field: str) -> str | list[int] | Instruction:
    what, record = "the record", {}
    if isinstance(value, dict):
        if text_field == "text" and (instruction := parse_instruction(value)):
            return instruction
        field = next((field for field in (text_field, *TOKEN_FIELDS) if field in value), None)
        if field is None or (field != text_field and text_field != "text"):
            filled = [name[:40] for name in value if value[name] is not None]
            raise ValueError(
                f"there is no field {text_field!r}, only {filled[:10]}; name the right one with `text_field`, "
                "or write 'messages', or 'prompt' and 'completion'"
            )
        value, what, record = value[field], f"the field {field!r}", value
    if isinstance(value, list) and all(type(id_) is int or (type(id_) is float and id_.is_integer()) for id_ in value):
        return parse_tokens(record, list(map(int, value)))  # Data frames write whole numbers as 7.0.
    if not isinstance(value, str):
        mend = "" if record else ", and write one record on each line"
        raise ValueError(f"{what} is {shown(value)}, neither text nor a list of token ids; mend or remove it{mend}")
    check_whole(value)
    return value
