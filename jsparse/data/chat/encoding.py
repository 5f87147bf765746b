"""From a conversation to its token ids, and which of them the assistant wrote.

Tokens are matched to an answer by encoding the text up to its two ends.
"""

import bisect
import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from jsparse.data.chat.template import MAX_TEMPLATE_CHARACTERS, Span
from jsparse.data.chat.worker import CappedWriter
from jsparse.data.chat.writing import ESCAPE, unescaped_specials
from jsparse.data.readers.decoding import read_whole
from jsparse.data.records.instructions import Conversation
from jsparse.data.records.messages import Message
from jsparse.data.report import Report

MaskedIds = tuple[np.ndarray, np.ndarray]
"""The ids [n], and a bool [n] that is true for the answers and the token that ends each."""


def read_template(file: str) -> str:
    """Return the source in the file that `chat_template` names, once it has compiled."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise ValueError(f"`chat_template` {file} is not a file; give one that holds a Jinja template")
    source = read_whole(path, MAX_TEMPLATE_CHARACTERS)
    if not source.strip():
        raise ValueError(f"`chat_template` {file} is empty; give a file that holds a Jinja template")
    CappedWriter(source, {}, "", f"`chat_template` {file}").call("compile")
    return source


class ChatEncoder:
    """Encodes chats with one template and one tokenizer.

    `special` matches the special tokens, whose ids are `special_ids`. `encode_parts` takes texts and those in turn.
    """

    def __init__(
        self,
        template: str,
        named_tokens: Mapping[str, str],
        special: re.Pattern[str],
        special_ids: Collection[int],
        encode_parts: Callable[[Sequence[str]], np.ndarray],
        decode: Callable[[np.ndarray], str],
    ) -> None:
        self._writer = CappedWriter(template, named_tokens, special.pattern)
        self._special, self._special_ids = unescaped_specials(special.pattern), frozenset(special_ids)
        self._encode_parts, self._decode = encode_parts, decode
        self._encode_head = functools.lru_cache(8)(self._encode)  # Most heads are a turn's header or its ending.

    @functools.cached_property
    def markers(self) -> frozenset[str]:
        """The special tokens that the template writes around the turns."""
        return frozenset(self._writer.call("markers"))

    @functools.cached_property
    def endings(self) -> frozenset[str]:
        """The special tokens with which the template ends an answer."""
        return frozenset(self._writer.call("endings"))

    def prompt(self, messages: list[Message]) -> np.ndarray:
        """Return the ids [n] up to where the next answer begins."""
        return self._encode(self.prompt_text(messages))

    def prompt_text(self, messages: list[Message]) -> str:
        """Return the text of that prompt, with `ESCAPE` before each special token that a message spells."""
        return self._writer.call("prompt", messages)

    def encode(self, conversation: Conversation) -> MaskedIds:
        """Encode the whole chat as the template writes it."""
        return self.records(conversation, Report(), parse_special=False, whole=True)[0]

    def records(
        self, conversation: Conversation, report: Report, *, parse_special: bool, whole: bool
    ) -> list[MaskedIds]:
        """Encode the records that `ChatWriter.write` makes of a chat."""
        records, counts, unused = self._writer.call("write", vars(conversation), parse_special, whole)
        report.add(counts, unused)
        return [self._masked(text, spans) for text, spans in records]

    def _masked(self, text: str, spans: Sequence[Span]) -> MaskedIds:
        """Encode `text` and mask its `spans`. A token that lies across the start or the end of one belongs to it."""
        specials = [match.span() for match in self._special.finditer(text)]
        ids = self._encode(text)
        positions = [position for position, id_ in enumerate(ids.tolist()) if id_ in self._special_ids]
        starts = [start for start, _ in specials] if len(positions) == len(specials) else []

        def tokens_before(end: int) -> tuple[int, int]:
            # No token lies across a special one, so only the text from the last of those on is encoded again.
            last = bisect.bisect_left(starts, end) - 1
            start, first = (starts[last], positions[last]) if last >= 0 and specials[last][1] <= end else (0, 0)
            within, touched = self._count_tokens(text[start:end], ids[first:])
            return first + within, first + touched

        mask = np.zeros(len(ids), bool)
        for start, end in spans:
            mask[tokens_before(start)[0] : tokens_before(end)[1]] = True
        return ids, mask

    def _count_tokens(self, head: str, ids: np.ndarray) -> tuple[int, int]:
        """Count those of `ids` [n] that lie within `head`, the start of their text, and those that hold some of it."""
        alone = self._encode_head(head)
        count = shared_length(ids, alone)
        if count == len(alone):
            return count, count
        # What follows has changed the last tokens. Decoders treat the first token specially, so one more is taken.
        first = max(count - 1, 0)
        wanted = self._decode(alone[first:])
        while count < len(ids):
            found = self._decode(ids[first : count + 1])
            if not wanted.startswith(found):
                break
            count += 1
            if found == wanted:
                return count, count
        return count, count + 1

    def _encode(self, text: str) -> np.ndarray:
        return self._encode_parts([part.replace(ESCAPE, "") for part in self._special.split(text)])


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """Count the ids with which `first` [n] and `second` [m] both begin."""
    count = min(len(first), len(second))
    (differences,) = (first[:count] != second[:count]).nonzero()
    return int(differences[0]) if len(differences) else count
