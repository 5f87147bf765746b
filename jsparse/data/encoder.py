"""From documents of each kind to the pieces of a token file."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jsparse.config.data import SourceConfig
from jsparse.data import copies
from jsparse.data.chat import SPELLED, shared_length
from jsparse.data.documents import Document, DocumentReader
from jsparse.data.instructions import Completion, Conversation, Labelled
from jsparse.data.streaming import encode_pieces
from jsparse.data.tally import Tally
from jsparse.data.template_limits import PastLimit
from jsparse.data.token_files import Findings, Piece
from jsparse.data.tokenizers.kinds import USUAL_END_TOKENS
from jsparse.data.tokenizers.loading import Tokenizer

PLAIN_NOTE = (
    "the tokenizer came without a chat template, so chats are written plainly, as 'User: ...' and 'Assistant: ...'; "
    "`chat_template` names another"
)
_UNANSWERED = "records without an answer skipped"
_UNENDED = "chats whose answers the template ends with no special token, so that the model cannot learn to stop"
_LONGEST_SPELLING = 256


class DocumentEncoder:
    """The pieces of all documents, which must be of one `kind`. `findings` is complete once they are used up."""

    def __init__(
        self, files: Sequence[Path], config: SourceConfig, tokenizer: Tokenizer, *, as_text: bool = False
    ) -> None:
        self._files, self.tokenizer, self._parses = files, tokenizer, config.parse_special_tokens
        self._tally = Tally(skip_bad_records=config.skip_bad_records)
        self._counts, self._documents = (
            self._tally.counts,
            iter(DocumentReader(files, config, self._tally, as_text=as_text)),
        )
        if (first := next(self._documents, None)) is None:
            mend = "records that are" if copies.is_copy(files[0]) else "`data` a file that is"
            raise self._empty("there is no text in {}", f"give {mend} not empty")
        self._first, self.kind, self.findings = first, first.kind, Findings()

    def __iter__(self) -> Iterator[Piece]:
        empty = True
        for document in itertools.chain([self._first], self._documents):
            if document.kind != self.kind:
                raise ValueError(
                    f"{self._first.place} and {document.place} mix {self.kind} with {document.kind}; "
                    "prepare each kind by itself with jsparse prepare, and give `data` both folders"
                )
            for piece in self._pieces(document):
                empty = False
                yield piece
        if empty:
            raise self._empty("no record in {} has an answer", "give completions or assistant turns")
        notes = self.findings.notes
        if self.findings.chat_template == self.tokenizer.plain_template:
            notes.append(PLAIN_NOTE)
        if self.tokenizer.end_of_text is None:
            notes.append("the tokenizer has no end-of-text token, so nothing marks where a document ends")
        notes += self._tally.notes()

    def lengths(self) -> Iterator[int]:
        """The tokens in each document of a text, in the place of its pieces."""
        for document in itertools.chain([self._first], self._documents):
            yield sum(len(piece.ids) for piece in self._pieces(document))

    def _pieces(self, document: Document) -> Iterator[Piece]:
        content = document.content
        if isinstance(content, list):
            yield Piece(np.array([token if 0 <= token < 2**31 else -1 for token in content], np.int32))
        elif isinstance(content, Iterator):
            yield from map(Piece, self._text(content))
        elif isinstance(content, Labelled):
            if any(content.answers):
                yield Piece(np.array(content.ids, np.int32), np.array(content.answers))
            else:
                self._counts[_UNANSWERED] += 1
        elif not (content.answers if isinstance(content, Conversation) else content.completion.strip()):
            self._counts[_UNANSWERED] += 1
        else:
            try:
                piece = self._chat(content) if isinstance(content, Conversation) else self._completion(content)
            except PastLimit as error:
                raise PastLimit(f"{document.place}: {error}") from None
            except ValueError as error:
                self._tally.reject(document.place, error)
            else:
                yield piece

    def _text(self, pieces: Iterator[str]) -> Iterator[np.ndarray]:
        tokenizer, tail, spells = self.tokenizer, "", False

        def watched() -> Iterator[str]:
            nonlocal tail, spells
            for piece in pieces:
                tail = tail[-_LONGEST_SPELLING:] + piece
                spells = spells or bool(tokenizer.spellings.search(tail))
                yield piece

        arrays = encode_pieces(tokenizer, watched(), parse_special=self._parses)
        first = next(arrays)
        yield from (self._opening(first), first)
        yield from arrays
        yield self._ending(tail)
        self._counts[SPELLED] += spells and not self._parses

    def _opening(self, ids: np.ndarray) -> np.ndarray:
        """The start token, unless the text has spelled it."""
        opening = self.tokenizer.opening
        return opening[:0] if self._parses and shared_length(ids, opening) else opening

    def _ending(self, text: str) -> np.ndarray:
        """The end token, unless `text` has spelled one."""
        tokenizer = self.tokenizer
        if self._parses:
            ends = {*USUAL_END_TOKENS, *tokenizer.chat.endings, tokenizer.named_tokens.get("eos_token")}
            if text.rstrip().endswith(tuple(tokenizer.special_tokens.keys() & ends)):
                return tokenizer.separator[:0]
        return tokenizer.separator

    def _chat(self, conversation: Conversation) -> Piece:
        tokenizer = self.tokenizer
        ids, answers = tokenizer.chat.encode(conversation, self._tally, parse_special=self._parses)
        self.findings.chat_template = tokenizer.chat_template or tokenizer.plain_template
        self._counts[_UNENDED] += set(ids[answers].tolist()).isdisjoint(tokenizer.special_tokens.values())
        return Piece(ids, answers)

    def _completion(self, record: Completion) -> Piece:
        """The prompt keeps the ids that it has alone, as in sampling, unless that would change the text."""
        tokenizer, text = self.tokenizer, record.prompt + record.completion
        encode = tokenizer.encode_spelled if self._parses else tokenizer.encode
        self._counts[SPELLED] += not self._parses and bool(tokenizer.spellings.search(text))
        prompt, ids = encode(record.prompt), encode(text)
        if shared_length(prompt, ids) < len(prompt):
            apart = np.concatenate([prompt, encode(record.completion)])
            ids = apart if tokenizer.decode(apart) == tokenizer.decode(ids) else ids
        asked = shared_length(prompt, ids)
        opening = self._opening(prompt)
        opening = opening if asked or len(opening) else tokenizer.separator  # No first is a target.
        ids = np.concatenate([opening, ids, self._ending(record.completion)])
        return Piece(ids, np.arange(len(ids)) >= len(opening) + asked)

    def _empty(self, lack: str, mend: str) -> ValueError:
        """The error when nothing is left to train on. `lack` has a place for the files' name."""
        files = self._files
        name = f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else copies.label(files[0])
        if self._tally.bad:
            return ValueError(
                f"{lack.format(name)} once bad records are skipped, such as {self._tally.bad[0]}; mend them"
            )
        return ValueError(f"{lack.format(name)}; {mend}")
