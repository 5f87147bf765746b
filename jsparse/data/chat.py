"""From a conversation to its ids, and which of them the assistant wrote.

Most templates do not say where an answer lies. It is found by writing the chat again with another answer in its place:
what changes is the answer. Tokens are matched to it by encoding the text up to its two ends.
"""

import os
import re
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jsparse.data.chat_template import ChatTemplate, Span
from jsparse.data.instructions import Conversation, Message

# Put before a special token's spelling inside a message. It is half a character, which no checked text holds.
_QUOTE = "\ud800"
_PROBE = str(uuid.uuid4().int)


class ChatEncoder:
    """`encode_parts` takes texts and special tokens in turn; `special` are the spellings of the latter."""

    def __init__(
        self,
        template: ChatTemplate,
        special: Collection[str],
        encode_parts: Callable[[Sequence[str]], np.ndarray],
        decode: Callable[[np.ndarray], str],
    ) -> None:
        self._template, self._encode_parts, self._decode = template, encode_parts, decode
        spellings = "|".join(map(re.escape, sorted(special, key=len, reverse=True))) or "(?!)"
        self._spelled = re.compile(f"(?={spellings})")
        self._special = re.compile(f"(?<!{_QUOTE})({spellings})")
        self._ending = re.compile(rf"\s*?({spellings})")
        self._written_roles: set[str] = set()

    def prompt(self, messages: list[Message]) -> np.ndarray:
        """The ids up to where the next answer begins."""
        return self._encode(self._write(Conversation(messages, []), ask=True)[1])

    def encode(self, conversation: Conversation) -> tuple[np.ndarray, np.ndarray]:
        """The ids [n], and a bool [n] that is true for the answers and the token that ends each.

        A token that lies across the start or the end of an answer belongs to it.
        """
        quoted, text, blocks = self._write(conversation)
        spans = [self._find_answer(quoted, turn, text) for turn in conversation.answers]
        spans = [block for block in blocks if any(block[0] < end and start < block[1] for start, end in spans)] or spans
        special = [match.span() for match in self._special.finditer(text)]
        ids = self._encode(text)
        mask = np.zeros(len(ids), bool)
        for start, end in spans:
            end = self._past_ending(text, start, end, special)
            mask[self._tokens_of(text[:start], ids)[0] : self._tokens_of(text[:end], ids)[1]] = True
        return ids, mask

    def endings(self) -> set[str]:
        """The special tokens with which the template ends an answer, in the middle of a chat and at its end."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
        with suppress(ValueError):
            _, *rests = self._template.render(turns * 2)[0].split(_PROBE)
            return {match[1] for rest in rests if (match := self._ending.match(rest))}
        return set()

    def _write(self, conversation: Conversation, *, ask: bool = False) -> tuple[Conversation, str, list[Span]]:
        """The conversation with its spellings of special tokens quoted, its text, and the generation blocks."""
        quoted = Conversation(self._quote(conversation.messages), conversation.answers, self._quote(conversation.tools))
        text, blocks = self._template.render(quoted.messages, quoted.tools, ask=ask)
        if quoted != conversation:
            unquoted, _ = self._template.render(conversation.messages, conversation.tools, ask=ask)
            if text.replace(_QUOTE, "") != unquoted:
                raise ValueError("the chat template rewrites a special token inside a message; remove the token")
        self._check_written(quoted)
        return quoted, text, blocks

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelled.sub(_QUOTE, value)
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return list(map(self._quote, value)) if isinstance(value, list) else value

    def _check_written(self, conversation: Conversation) -> None:
        """Many templates pass over what they do not know."""
        used = {"tools": conversation.tools, "tool_calls": any("tool_calls" in m for m in conversation.messages)}
        for field in used:
            if used[field] and field not in self._template.source:
                raise _left_out(repr(field))
        for turn, message in enumerate(conversation.messages):
            if message["role"] not in self._written_roles:
                self._around(conversation, turn, message if "tool_calls" not in message else {})
                self._written_roles.add(message["role"])

    def _around(self, conversation: Conversation, turn: int, fields: Message) -> tuple[str, str]:
        """The text before and after the content of one turn, if that has no other `fields` than these."""
        messages = list(conversation.messages)
        role = messages[turn]["role"]
        messages[turn] = fields | {"role": role, "content": _PROBE}
        before, found, after = self._template.render(messages, conversation.tools)[0].partition(_PROBE)
        if not found:
            raise _left_out(f"message {turn + 1} ({role})")
        return before, after

    def _find_answer(self, conversation: Conversation, turn: int, text: str) -> Span:
        before, after = self._around(conversation, turn, {})
        start = _shared_characters(text, before)
        end = len(text) - _shared_characters(text[start:][::-1], after[::-1])
        with suppress(ValueError):  # Blanks between the prompt and the answer are the model's to write.
            asked, _ = self._template.render(conversation.messages[:turn], conversation.tools, ask=True)
            if text.startswith(asked) and text[len(asked) : start].isspace():
                start = len(asked)
        return start, end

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


def _shared_characters(text: str, start: str) -> int:
    return len(start if text.startswith(start) else os.path.commonprefix([text, start]))  # noqa: RUF071


def _left_out(what: str) -> ValueError:
    return ValueError(f"the chat template leaves out {what}; remove that, or give a `chat_template` that writes it")
