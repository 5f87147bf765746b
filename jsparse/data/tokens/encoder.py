"""From documents of each kind to the pieces of a token file."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jsparse.config.data import SourceConfig
from jsparse.data import in_memory
from jsparse.data.chat.encoding import shared_length
from jsparse.data.chat.worker import PastLimit
from jsparse.data.chat.writing import SPELLED
from jsparse.data.readers.documents import Document, DocumentReader
from jsparse.data.readers.formats import READERS, suffix
from jsparse.data.records.instructions import Completion, Conversation, Instruction, Labelled
from jsparse.data.records.preferences import EQUAL_ANSWERS
from jsparse.data.report import Ambiguous, Report
from jsparse.data.tokenizers.kinds import USUAL_END_TOKENS
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.data.tokens.pairs import with_pairs_as_chats
from jsparse.data.tokens.token_files import Findings, Piece

PLAIN_NOTE = (
    "the tokenizer came without a chat template, so chats are written plainly, as 'User: ...' and 'Assistant: ...'; "
    "`chat_template` names another"
)
_UNANSWERED = "records without an answer skipped"
_UNENDED = "chats whose answers the template ends with no special token, so that the model cannot learn to stop"
_ENDED = "chats that get the end-of-text token after their last answer, which the template ends with no special token"
_LONGEST_SPELLING = 256
_MOST_UNANSWERED = 0.1

CONTEXT = 256  # The characters on each side of a cut in a long text that are checked for its effect.
MAX_UNCUT = 1_500_000  # Characters. The memory that a tokenizer takes grows with its longest word.

# Before a space if there is one. Else before a line end or punctuation, but not inside "it's".
_WORD_ENDS = (re.compile(r"\S(?= )"), re.compile(r"[^\W_](?=[^\w'])"))
_TRIES = 8


class DocumentEncoder:
    """Yields the pieces of all documents, which must be of one `kind`. After the last, `findings` is complete."""

    def __init__(self, files: Sequence[Path], config: SourceConfig, tokenizer: Tokenizer) -> None:
        self._files, self._config, self.tokenizer = files, config, tokenizer
        self._parses = config.parse_special_tokens
        self._report = Report(skip_bad_records=config.skip_bad_records)
        self._counts, self._reader = self._report.counts, DocumentReader(files, config, self._report)
        self._documents = iter(self._reader)
        first = next(self._documents, None)
        if first is None:
            mend = "records that are" if in_memory.is_copy(files[0]) else "`data` a file that is"
            raise self._empty("there is no text in {}", f"give {mend} not empty")
        self._first, self.kind, self.findings = first, first.kind, Findings()
        self.findings.objective = "dpo" if first.rejected else "kto" if config.objective == "kto" else None
        self.findings.field_names = list(first.numbers)
        self._first_unanswered, self._lacking = "", set[str]()
        self.place = first.place
        """Where the document of the latest piece stands."""

    def __iter__(self) -> Iterator[Piece]:
        documents = self._of_one_kind()
        if self.kind in ("instructions", "preference pairs"):
            documents = with_pairs_as_chats(documents, self._config, self.tokenizer)
        records, tokens, path = 0, 0, None
        for document in documents:
            if document.path != path:
                self.findings.file_starts.append(tokens)
                path = document.path
            self.place = document.place
            for number, piece in enumerate(self._pieces(document)):
                records, tokens = records + (number == 0), tokens + len(piece.ids)
                yield piece if number == 0 else piece._replace(continues=True)
        self._conclude(records)

    def _of_one_kind(self) -> Iterator[Document]:
        for document in itertools.chain([self._first], self._documents):
            if document.kind != self.kind:
                mend = (
                    "give each kind its own folder from jsparse prepare, or in a run its own weight in `data_weights`"
                )
                if "preference pairs" in (self.kind, document.kind):
                    mend = "give only pairs for DPO, or train on their chosen answers with `objective` sft"
                raise ValueError(
                    f"{self._first.place} and {document.place} mix {self.kind} with {document.kind}; {mend}"
                )
            yield document

    def _conclude(self, records: int) -> None:
        """Judge the data as a whole, now that `records` of it have given tokens, and complete the findings."""
        if not records:
            raise self._empty("no record in {} has an answer", "give completions or assistant turns")
        unanswered = self._counts[_UNANSWERED]
        if unanswered > max(1, _MOST_UNANSWERED * (records + unanswered)) and not self._config.skip_bad_records:
            raise ValueError(
                f"{unanswered:,} of {records + unanswered:,} records have no answer to train on, the first at "
                f"{self._first_unanswered}; mend them, or leave them out with `skip_bad_records`"
            )
        if any(suffix(path) in READERS for path in self._files):
            columns = self._reader.columns
            self.findings.absent_columns = [name for name in columns.unseen if name != columns.text_field]
        notes = self.findings.notes
        if self.findings.chat_template == self.tokenizer.plain_template:
            notes.append(PLAIN_NOTE)
        if self.tokenizer.end_of_text is None:
            notes.append("the tokenizer has no end-of-text token, so nothing marks where a document ends")
        notes += self._report.notes()
        named = "\n".join(notes)
        self.findings.named_files = {str(i): str(path) for i, path in enumerate(self._files) if str(path) in named}

    def _pieces(self, document: Document) -> Iterator[Piece]:
        content = document.content
        if isinstance(content, list):
            yield Piece(np.array([token if 0 <= token < 2**31 else -1 for token in content], np.int32))
        elif isinstance(content, Iterator):
            yield from map(Piece, self._text(content, document))
        elif not _has_answer(content):
            self._counts[_UNANSWERED] += 1
            self._first_unanswered = self._first_unanswered or document.place
        else:
            sides = [content] if document.rejected is None else [content, document.rejected]
            for side in sides:
                if isinstance(side, Completion):
                    self._check_spelled(side.prompt + side.completion, document)
            try:
                pieces = self._with_numbers(list(map(self._instruction, sides)), document)
            except PastLimit as error:
                raise PastLimit(f"{document.place}: {error}") from None
            except ValueError as error:
                self._report.reject(document.place, error)
            else:
                yield from pieces

    def _instruction(self, content: Instruction) -> list[Piece]:
        if isinstance(content, Labelled):
            return [Piece(np.array(content.ids, np.int32), np.array(content.answers))]
        return self._chat(content) if isinstance(content, Conversation) else [self._completion(content)]

    def _with_numbers(self, sides: list[list[Piece]], document: Document) -> list[Piece]:
        """Return the pieces of a record's answer, or of its two, with the fields that the objective reads."""
        if self.findings.objective and any(len(pieces) > 1 for pieces in sides):
            raise ValueError(
                "the chat template writes its answers as several records, and a preference judges one; "
                "give it one answer, or add `whole_chats`"
            )
        if self.findings.objective and not all(np.any(pieces[0].answers[1:]) for pieces in sides):  # type: ignore[index]
            raise ValueError("the chat template leaves nothing of an answer; mend or remove it")
        if len(sides) == 2:
            (chosen,), (rejected,) = sides
            if np.array_equal(chosen.ids, rejected.ids):
                raise ValueError(f"as tokens, {EQUAL_ANSWERS}")
            return [chosen._replace(numbers=(1,)), rejected._replace(numbers=(0,))]
        names = self.findings.field_names
        for name in sorted(set(names) - document.numbers.keys() - self._lacking):
            self._lacking.add(name)
            self._report.remark(f"{document.place} has no number as {name[:40]!r}, so `loss` does not get that field")
        numbers = tuple(document.numbers.get(name, math.nan) for name in names)
        return [piece._replace(numbers=numbers) for piece in sides[0]]

    def _text(self, pieces: Iterator[str], document: Document) -> Iterator[np.ndarray]:
        tokenizer, tail, spells = self.tokenizer, "", False

        def watched() -> Iterator[str]:
            nonlocal tail, spells
            for piece in pieces:
                tail = tail[-_LONGEST_SPELLING:] + piece
                if tokenizer.spellings.search(tail):
                    spells = True
                    self._check_spelled(tail, document)
                yield piece

        arrays = encode_pieces(tokenizer, watched(), parse_special=self._parses)
        first = next(arrays)
        yield from (self._opening(first), first)
        yield from arrays
        yield self._ending(tail)
        self._counts[SPELLED] += spells and not self._parses

    def _check_spelled(self, text: str, document: Document) -> None:
        """Refuse a text that may have been through a template, until the user says how to read it."""
        if self._parses or self._config.special_tokens_as_text:
            return
        if marker := self.tokenizer.marker_in(text, anywhere=suffix(document.path) in READERS):
            raise Ambiguous(
                f"{document.place} spells the special token {marker}; if you have applied a template yourself, give "
                "`parse_special_tokens`, and to train on its letters `special_tokens_as_text`"
            )

    def _opening(self, ids: np.ndarray) -> np.ndarray:
        """Return the start token, unless the text has spelled it."""
        opening = self.tokenizer.opening
        return opening[:0] if self._parses and shared_length(ids, opening) else opening

    def _ending(self, text: str) -> np.ndarray:
        """Return the end token, unless `text` has spelled one."""
        tokenizer = self.tokenizer
        if self._parses:
            ends = {*USUAL_END_TOKENS, *tokenizer.chat.endings, tokenizer.named_tokens.get("eos_token")}
            if text.rstrip().endswith(tuple(tokenizer.special_tokens.keys() & ends)):
                return tokenizer.separator[:0]
        return tokenizer.separator

    def _chat(self, conversation: Conversation) -> list[Piece]:
        tokenizer, whole = self.tokenizer, self._config.whole_chats
        records = tokenizer.chat.records(conversation, self._report, parse_special=self._parses, whole=whole)
        self.findings.chat_template = tokenizer.chat_template or tokenizer.plain_template
        return [self._ended(*record) for record in records]

    def _ended(self, ids: np.ndarray, answers: np.ndarray) -> Piece:
        """Add the end token to a chat whose answers end with no special token, so that the model learns to stop."""
        tokenizer = self.tokenizer
        if not set(ids[answers].tolist()).isdisjoint(tokenizer.special_tokens.values()):
            return Piece(ids, answers)
        if self._config.whole_chats or tokenizer.end_of_text is None or not answers.any():
            self._counts[_UNENDED] += 1
            return Piece(ids, answers)
        self._counts[_ENDED] += 1
        stop = np.flatnonzero(answers)[-1] + 1
        return Piece(np.append(ids[:stop], tokenizer.separator), np.append(answers[:stop], True))

    def _completion(self, record: Completion) -> Piece:
        """Encode a pair. The prompt keeps the ids that it has alone, as in sampling, unless that changes the text."""
        tokenizer, text = self.tokenizer, record.prompt + record.completion
        encode = tokenizer.encode_spelled if self._parses else tokenizer.encode
        self._counts[SPELLED] += not self._parses and bool(tokenizer.spellings.search(text))
        prompt, ids = encode(record.prompt), encode(text)
        if shared_length(prompt, ids) < len(prompt):
            apart = np.concatenate([prompt, encode(record.completion)])
            ids = apart if tokenizer.decode(apart) == tokenizer.decode(ids) else ids
        asked = shared_length(prompt, ids)
        opening = self._opening(prompt)
        if not asked and not len(opening):
            opening = tokenizer.separator  # A row's first token is never a target, so something must stand before it.
        ids = np.concatenate([opening, ids, self._ending(record.completion)])
        return Piece(ids, np.arange(len(ids)) >= len(opening) + asked)

    def _empty(self, problem: str, mend: str) -> ValueError:
        """Return the error when nothing is left to train on. `problem` has a place for the files' name."""
        files = self._files
        name = f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else in_memory.label(files[0])
        if self._report.bad:
            return ValueError(
                f"{problem.format(name)} once bad records are skipped, such as {self._report.bad[0]}; mend them"
            )
        return ValueError(f"{problem.format(name)}; {mend}")


def _has_answer(record: Instruction) -> bool:
    if isinstance(record, Completion):
        return bool(record.completion.strip())
    return any(record.answers) if isinstance(record, Labelled) else bool(record.answers)


def encode_pieces(tokenizer: Tokenizer, pieces: Iterable[str], *, parse_special: bool = False) -> Iterator[np.ndarray]:
    """Yield arrays that join to the ids of the whole text, unless `MAX_UNCUT` characters pass with no word end.

    A cut is made at the end of a word, once the tokenizer has shown that what follows changes no token before it. The
    next piece is encoded behind some of the text before the cut, as many tokenizers treat a text's start specially.
    """
    encode = tokenizer.encode_spelled if parse_special else tokenizer.encode
    held, done = "", 0  # The first `done` tokens of `held` have been given already.
    for piece in pieces:
        start, held = len(held), held + piece
        found = _find_cut(encode, held, start) if start >= CONTEXT else None
        if found:
            cut, context_tokens = found
            yield encode(held[:cut])[done:]
            held, done = held[cut - CONTEXT :], context_tokens
        elif start > MAX_UNCUT:
            yield encode(held[:start])[done:]
            held, done = piece, 0
    yield encode(held)[done:]


def _find_cut(encode: Callable[[str], np.ndarray], text: str, start: int) -> tuple[int, int] | None:
    """Return a safe place to cut after `start`, and the number of tokens in the context before it."""
    for word_end in _WORD_ENDS:
        for match in itertools.islice(word_end.finditer(text, start, len(text) - CONTEXT), _TRIES):
            cut = match.end()
            before = encode(text[cut - CONTEXT : cut])
            if np.array_equal(before, encode(text[cut - CONTEXT : cut + CONTEXT])[: len(before)]):
                return cut, len(before)
    return None
