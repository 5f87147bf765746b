"""Documents from plain text and from files of records, streamed."""

import itertools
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


class DocumentReader:
    """The documents of `files`. No plain text is ever whole in memory. `blank` counts the empty files and records."""

    def __init__(self, files: Sequence[Path], encoding: str | None, text_field: str) -> None:
        self.files, self.encoding, self.text_field = files, encoding, text_field
        self.blank = 0

    def __iter__(self) -> Iterator[Document]:
        for path in self.files:
            if (container := paths.container_of(path)) is None:
                yield from self._texts(str(path), read_text(path, self.encoding))
                continue
            for place, record in container.read(path, self.encoding):
                try:
                    content = _content(record, self.text_field)
                except ValueError as error:
                    raise ValueError(f"{place}: {error}") from None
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
