"""Documents from plain text and from files of records, streamed."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jsparse.config.data import SourceConfig
from jsparse.data import paths
from jsparse.data.columns import Columns
from jsparse.data.containers import READERS, suffix
from jsparse.data.csv_files import NoHeader
from jsparse.data.decoding import read_text
from jsparse.data.instructions import Instruction
from jsparse.data.records import parse_record
from jsparse.data.tally import Tally

END_OF_TEXT = "<|endoftext|>"

_LIKE_RECORDS = re.compile(r'\s*\[?\s*\{\s*"\w+"\s*:|"?(prompt|instruction|messages)"?[,;\t]"?\w', re.IGNORECASE)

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

    A plain text is one document, and so is a record of JSON or a table. A literal `<|endoftext|>` parts documents,
    and blank ones are left out. `encoding` is that of files that are not UTF-8 and have no byte-order mark.
    """
    files, _ = paths.text_files(paths.expand([path], "path"))
    for document in DocumentReader(files, SourceConfig(encoding=encoding, text_field=text_field), Tally()):
        if not isinstance(document.content, Iterator):
            what = "token ids" if isinstance(document.content, list) else "an instruction"
            raise ValueError(f"{document.place} holds {what}, not text; give a file of text")
        yield "".join(document.content)


class DocumentReader:
    """The documents of `files`. No plain text is ever whole in memory."""

    def __init__(self, files: Sequence[Path], config: SourceConfig, tally: Tally, *, as_text: bool = False) -> None:
        """With `as_text`, every file is plain text, whatever its ending."""
        self.files, self.tally, self._encoding, self._columns = files, tally, config.encoding, Columns(config)
        self._readers = {} if as_text else READERS

    def __iter__(self) -> Iterator[Document]:
        for path in self.files:
            try:
                yield from self._records(path) if suffix(path) in self._readers else self._plain(path)
            except NoHeader as error:
                self.tally.remark(f"{error}, so all of it is trained on as one text; `columns` names its columns")
                yield from self._texts(str(path), read_text(path, self._encoding))
        for name in self._columns.unseen.keys() - {self._columns.text_field}:
            self.tally.remark(f"`columns` names {name!r}, which no record has")

    def _plain(self, path: Path) -> Iterator[Document]:
        pieces = read_text(path, self._encoding)
        if _LIKE_RECORDS.match(head := next(pieces, "")):
            self.tally.remark(f"{path} is read as plain text; if it holds records, end its name in .jsonl or .csv")
        return self._texts(str(path), itertools.chain([head], pieces))

    def _records(self, path: Path) -> Iterator[Document]:
        for place, record in self._readers[suffix(path)](path, self._encoding, self._columns, self.tally):
            try:
                if isinstance(record, ValueError):
                    raise record
                contents = parse_record(record, self._columns, self.tally)
            except ValueError as error:
                self.tally.reject(place, error)
                continue
            for content in contents:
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
        self.tally.counts["empty files and records skipped"] += not found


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
