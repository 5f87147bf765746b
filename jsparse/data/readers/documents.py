"""Documents from plain text and from files of records, streamed."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jsparse.config.data import SourceConfig
from jsparse.data.readers.decoding import read_text
from jsparse.data.readers.formats import ARCHIVES, READERS, suffix
from jsparse.data.records.columns import Columns
from jsparse.data.records.instructions import Completion, Conversation, Instruction, Scored
from jsparse.data.records.parsing import parse_record
from jsparse.data.report import Report

END_OF_TEXT = "<|endoftext|>"

_PROSE_SUFFIXES = ("", ".txt", ".text", ".dat", ".data")
_JSON_OBJECT = re.compile(r'\s*(\[\s*){0,2}\{\s*"[^"\n]+"\s*:')
_RECORD_KEY = re.compile(r'"(messages|conversations?|role|prompt|instruction|text|input_ids|chosen)"\s*:')
_COLUMN = '"?(id|prompt|completion|instruction|input|context|output|response|question|answer|text|label|messages)"?'
_HEADER = re.compile(rf'("?\w+"?[,;\t])*?{_COLUMN}[,;\t] ?("?\w+"?[,;\t])*?{_COLUMN}([,;\t]"?\w+"?)*\n', re.IGNORECASE)

_NOT_TEXT = {
    **dict.fromkeys(ARCHIVES, "is an archive; unpack it first, as only .gz is read directly"),
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "is a spreadsheet; save it as CSV"),
    **dict.fromkeys((".pdf", ".docx", ".doc", ".odt", ".epub"), "is a document; save its text as .txt"),
}

Kind = Literal["text", "token lists", "instructions", "preference pairs"]


@dataclass(frozen=True)
class Document:
    """`content` is token ids, an instruction, or a text in pieces that must be used up before the next document."""

    place: str
    content: Iterator[str] | list[int] | Instruction
    path: Path
    numbers: dict[str, float] = field(default_factory=dict)
    """The numeric fields that the objective reads."""
    rejected: Completion | Conversation | None = None
    """The other answer of a pair, whose chosen one is `content`."""

    @property
    def kind(self) -> Kind:
        if self.rejected is not None:
            return "preference pairs"
        if isinstance(self.content, Iterator):
            return "text"
        return "token lists" if isinstance(self.content, list) else "instructions"


class DocumentReader:
    """Yields the documents of `files`. No plain text is ever whole in memory."""

    def __init__(self, files: Sequence[Path], config: SourceConfig, report: Report) -> None:
        self.files, self.report = files, report
        self._encoding, self.columns = config.encoding, Columns(config)

    def __iter__(self) -> Iterator[Document]:
        for path in self.files:
            yield from self._records(path) if suffix(path) in READERS else self._plain(path)

    def _plain(self, path: Path) -> Iterator[Document]:
        if suffix(path) in _NOT_TEXT:
            raise ValueError(f"{path} {_NOT_TEXT[suffix(path)]}")
        pieces = read_text(path, self._encoding)
        head = next(pieces, "")
        if _JSON_OBJECT.match(head) and (suffix(path) in _PROSE_SUFFIXES or _RECORD_KEY.search(head, 0, 200)):
            raise _not_plain(path, "records of JSON", ".jsonl")
        if _HEADER.match(head[:500]):
            raise _not_plain(path, "a table", ".csv")
        return self._texts(str(path), itertools.chain([head], pieces), path)

    def _records(self, path: Path) -> Iterator[Document]:
        for place, record in READERS[suffix(path)](path, self._encoding, self.columns, self.report):
            try:
                if isinstance(record, ValueError):
                    raise record
                contents = parse_record(record, self.columns, self.report)
            except ValueError as error:
                self.report.reject(place, error)
                continue
            for content in contents:
                if isinstance(content, str):
                    yield from self._texts(place, [content], path)
                elif isinstance(content, Scored):
                    yield Document(place, content.instruction, path, content.numbers, content.rejected)
                else:
                    yield Document(place, content, path)

    def _texts(self, place: str, pieces: Iterable[str], path: Path) -> Iterator[Document]:
        """Yield the documents between the end-of-text markers, without those that are blank."""
        found = False
        for _, group in itertools.groupby(_number_pieces(pieces), key=lambda pair: pair[0]):
            rest, head = (piece for _, piece in group), []
            for piece in rest:
                head.append(piece)
                if not piece.isspace():
                    found = True
                    yield Document(place, itertools.chain(head, rest), path)
                    break
        self.report.counts["empty files and records skipped"] += not found


def _not_plain(path: Path, what: str, ending: str) -> ValueError:
    return ValueError(
        f"{path} holds {what}, and its name says plain text; end its name in {ending}, "
        "or to train on it as it is, make it the 'text' of a record"
    )


def _number_pieces(pieces: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Yield the text between the markers in non-empty pieces, each with the count of markers before it."""
    number, held = 0, ""
    for piece in pieces:
        *ended, last = (held + piece).split(END_OF_TEXT)
        start = last.rfind("<", -len(END_OF_TEXT))  # The next piece may complete a marker.
        last, held = (last, "") if start < 0 else (last[:start], last[start:])
        yield from ((i, text) for i, text in enumerate([*ended, last], number) if text)
        number += len(ended)
    if held:
        yield number, held
