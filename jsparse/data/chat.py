"""From a conversation to its ids, and which of them the assistant wrote.

Tokens are matched to an answer by encoding the text up to its two ends.
"""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jsparse.data.answers import AnswerFinder
from jsparse.data.chat_fitting import check_written, fitted
from jsparse.data.chat_template import PROBE, ChatTemplate, Span
from jsparse.data.instructions import Conversation
from jsparse.data.messages import Message
from jsparse.data.tally import Tally
from jsparse.data.template_limits import refusals_ignored

SPELLED = "records that spell special tokens, which stay text unless `parse_special_tokens` is given"
_UNPROMPTED = "answers that do not follow the template's generation prompt, which sampling gives"

# Put before a special token's spelling inside a message. It is half a character, which no checked text holds.
_QUOTE = "\ud800"


class ChatEncoder:
    """`encode_parts` takes texts and special tokens in turn; `special` matches the spellings of the latter."""

    def __init__(
        self,
        template: ChatTemplate,
        special: re.Pattern[str],
        encode_parts: Callable[[Sequence[str]], np.ndarray],
        decode: Callable[[np.ndarray], str],
    ) -> None:
        self._template, self._encode_parts, self._decode = template, encode_parts, decode
        self._spelled = re.compile(f"(?={special.pattern})")
        self._special = re.compile(f"(?<!{_QUOTE}){special.pattern}")
        self._ending = re.compile(rf"\s*?{special.pattern}")

    def prompt(self, messages: list[Message]) -> np.ndarray:
        """The ids up to where the next answer begins."""
        return self._encode(self._write(Conversation(messages, []), Tally(), ask=True)[1])

    def encode(
        self, conversation: Conversation, tally: Tally | None = None, *, parse_special: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids [n], and a bool [n] that is true for the answers and the token that ends each.

        A token that lies across the start or the end of an answer belongs to it.
        """
        tally = tally or Tally()
        written, text, blocks = self._write(conversation, tally, parse_special=parse_special)
        finder, spans = AnswerFinder(self._template, written, text), []
        for turn in conversation.answers:
            start, prompted = finder.start(turn)
            spans.append((start, finder.end(turn, start, self._special, self.endings)))
            tally.counts[_UNPROMPTED] += not prompted
        if len(spans) < sum(message["role"] == "assistant" for message in written.messages):
            blocks = [block for block in blocks if any(block[0] < end and start < block[1] for start, end in spans)]
        special = [match.span() for match in self._special.finditer(text)]
        ids = self._encode(text)
        mask = np.zeros(len(ids), bool)
        for start, end in blocks or spans:
            end = self._past_ending(text, start, end, special)
            mask[self._tokens_of(text[:start], ids)[0] : self._tokens_of(text[:end], ids)[1]] = True
        return ids, mask

    @functools.cached_property
    def endings(self) -> Collection[str]:
        """The special tokens with which the template ends an answer, in the middle of a chat and at its end."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PROBE}]
        with refusals_ignored():
            _, *rests = self._template.render(Conversation(turns * 2, []))[0].split(PROBE)
            return {match[1] for rest in rests if (match := self._ending.match(rest))}
        return set()

    def _write(
        self, conversation: Conversation, tally: Tally, *, ask: bool = False, parse_special: bool = False
    ) -> tuple[Conversation, str, list[Span]]:
        """The conversation as the template gets it, its text, and the generation blocks."""
        plain = fitted(conversation, self._template, tally)
        quoted = plain if parse_special else Conversation(**{k: self._quote(v) for k, v in vars(plain).items()})
        text, blocks = self._template.render(quoted, ask=ask)
        if quoted != plain:
            if text.replace(_QUOTE, "") != self._template.render(plain, ask=ask)[0]:
                raise ValueError(
                    "the chat template rewrites a special token inside a message; "
                    "remove the token, or add `parse_special_tokens`"
                )
            tally.counts[SPELLED] += _QUOTE in text
        check_written(quoted, self._template, tally)
        return quoted, text, blocks

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelled.sub(_QUOTE, value)
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return list(map(self._quote, value)) if isinstance(value, list) else value

    def _past_ending(self, text: str, start: int, end: int, special: Sequence[Span]) -> int:
        """`end`, moved past the special token that ends the answer unless that is within it."""
        last = start + len(text[start:end].rstrip())
        for first, stop in special:
            if first < last <= stop:
                return max(stop, end)
        return match.end() if (match := self._ending.match(text, end)) else end

    def _tokens_of(self, head: str, ids: np.ndarray) -> tuple[int, int]:
        """How many of `ids` lie within `head`, the start of their text; and how many hold some of it."""
        alone = self._encode(head)
        count = shared_length(ids, alone)
        if count == len(alone):
            return count, count
        # What follows has changed the last tokens. Decoders treat the first token specially, so one more is taken.
        first = max(count - 1, 0)
        wanted = self._decode(alone[first:])
        while count < len(ids) and wanted.startswith(found := self._decode(ids[first : count + 1])):
            count += 1
            if found == wanted:
                return count, count
        return count, count + 1

    def _encode(self, text: str) -> np.ndarray:
        return self._encode_parts([part.replace(_QUOTE, "") for part in self._special.split(text)])


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    """The number of ids with which both begin."""
    count = min(len(first), len(second))
    return int(np.argmax(np.append(first[:count] != second[:count], True)))
