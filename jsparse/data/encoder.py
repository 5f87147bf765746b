"""From documents of each kind to the pieces of a token file."""

import collections
import itertools
from collections.abc import Iterator

import numpy as np

from jsparse.data import copies
from jsparse.data.chat import shared_length
from jsparse.data.documents import Document, DocumentReader
from jsparse.data.instructions import Completion, Conversation, Labelled
from jsparse.data.streaming import encode_pieces
from jsparse.data.token_files import Findings, Piece
from jsparse.data.tokenizers.loading import Tokenizer

PLAIN_NOTE = (
    "the tokenizer came without a chat template, so chats are written plainly, as 'User: ...' and 'Assistant: ...'; "
    "`chat_template` names another"
)
_UNANSWERED = "records without an answer skipped"
_UNENDED = "chats whose answers the template ends with no special token, so that the model cannot learn to stop"


class DocumentEncoder:
    """The pieces of all documents, which must be of one `kind`. `findings` is complete once they are used up."""

    def __init__(self, reader: DocumentReader, tokenizer: Tokenizer) -> None:
        self._reader, self._tokenizer, self._documents = reader, tokenizer, iter(reader)
        self._counts: collections.Counter[str] = collections.Counter()
        if (first := next(self._documents, None)) is None:
            mend = "records that are" if copies.is_copy(reader.files[0]) else "`data` a file that is"
            raise ValueError(f"there is no text in {self._files()}; give {mend} not empty")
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
            raise ValueError(f"no record in {self._files()} has an answer; give completions or assistant turns")
        notes = self.findings.notes
        if self.findings.chat_template == self._tokenizer.plain_template:
            notes.append(PLAIN_NOTE)
        if self._tokenizer.end_of_text is None:
            notes.append("the tokenizer has no end-of-text token, so nothing marks where a document ends")
        self._counts["empty files and records skipped"] = self._reader.blank
        notes += [f"{what}: {count:,}" for what, count in self._counts.items() if count]

    def _pieces(self, document: Document) -> Iterator[Piece]:
        tokenizer, content = self._tokenizer, document.content
        if isinstance(content, list):
            yield Piece(np.array([token if 0 <= token < 2**31 else -1 for token in content], np.int32))
        elif isinstance(content, Iterator):
            arrays = itertools.chain([tokenizer.opening], encode_pieces(tokenizer, content), [tokenizer.separator])
            yield from map(Piece, arrays)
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
            except ValueError as error:
                raise ValueError(f"{document.place}: {error}") from None
            yield piece

    def _chat(self, conversation: Conversation) -> Piece:
        tokenizer = self._tokenizer
        self.findings.chat_template = tokenizer.chat_template or tokenizer.plain_template
        ids, answers = tokenizer.chat.encode(conversation)
        self._counts[_UNENDED] += set(ids[answers].tolist()).isdisjoint(tokenizer.special_tokens.values())
        return Piece(ids, answers)

    def _completion(self, record: Completion) -> Piece:
        """The prompt keeps the ids that it has alone, as in sampling, unless that would change the text."""
        tokenizer = self._tokenizer
        prompt, ids = tokenizer.encode(record.prompt), tokenizer.encode(record.prompt + record.completion)
        if shared_length(prompt, ids) < len(prompt):
            apart = np.concatenate([prompt, tokenizer.encode(record.completion)])
            ids = apart if tokenizer.decode(apart) == tokenizer.decode(ids) else ids
        asked = shared_length(prompt, ids)
        opening = tokenizer.opening if asked or len(tokenizer.opening) else tokenizer.separator  # No first is a target.
        ids = np.concatenate([opening, ids, tokenizer.separator])
        return Piece(ids, np.arange(len(ids)) >= len(opening) + asked)

    def _files(self) -> str:
        files = self._reader.files
        return f"{files[0]} and {len(files) - 1:,} more" if len(files) > 1 else copies.label(files[0])
