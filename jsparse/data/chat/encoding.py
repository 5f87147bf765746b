"""From a conversation to its ids, and which of them the assistant wrote.

Tokens are matched to an answer by encoding the text up to its two ends.
"""

import bisect
import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jsparse.data.chat.answers import AnswerFinder
from jsparse.data.chat.fitting import find_lost, fitted, joined, knows_reasoning, with_reasoning
from jsparse.data.chat.template import PROBE, ChatTemplate, Span
from jsparse.data.chat.template_limits import refusals_ignored
from jsparse.data.records.instructions import Conversation
from jsparse.data.records.messages import Message
from jsparse.data.report import Report

SPELLED = "records that spell special tokens, which stay text unless `parse_special_tokens` is given"
_UNPROMPTED = "answers that do not follow the template's generation prompt, which sampling gives"
_REPROMPTED = (
    "answers that train after the generation prompt of sampling, which the template writes otherwise in a chat"
)
_APART = "chats that train as several records, as the template rewrites a turn once more follow"
_NO_REASONING = "chats whose reasoning the template leaves out, in some turns or in all"
_BESIDE_CALL = "chats in which the template leaves out the text beside a tool call"

Marked = tuple[np.ndarray, np.ndarray]
"""The ids [n], and a bool [n] that is true for the answers and the token that ends each."""

# Put before a special token's spelling inside a message. It is half a character, which no checked text holds.
_QUOTE = "\ud800"


class ChatEncoder:
    """`encode_parts` takes texts and special tokens in turn; `special` and `special_ids` are those of the latter."""

    def __init__(
        self,
        template: ChatTemplate,
        special: re.Pattern[str],
        special_ids: Collection[int],
        encode_parts: Callable[[Sequence[str]], np.ndarray],
        decode: Callable[[np.ndarray], str],
    ) -> None:
        self._template, self._encode_parts, self._decode = template, encode_parts, decode
        self._special_ids = frozenset(special_ids)
        self._spelled = re.compile(f"(?={special.pattern})")
        self._special = re.compile(f"(?<!{_QUOTE}){special.pattern}")
        self._ending = re.compile(rf"\s*?{special.pattern}")

    def prompt(self, messages: list[Message]) -> np.ndarray:
        """The ids up to where the next answer begins."""
        return self._encode(self._prompt(self._given(Conversation(messages, []), Report())))

    def encode(self, conversation: Conversation, *, parse_special: bool = False) -> Marked:
        """The whole chat as the template writes it."""
        return self.records(conversation, Report(), parse_special=parse_special, whole=True)[0]

    def records(
        self, conversation: Conversation, report: Report, *, parse_special: bool = False, whole: bool = False
    ) -> list[Marked]:
        """The records in which each answer follows the prompt that sampling would give, and has its reasoning.

        Under most templates that is one record, the whole chat. An answer that the whole chat does not hold in that
        way gets a record of its own, unless `whole` is given.
        """
        chat = self._given(conversation, report, parse_special=parse_special)
        text, blocks = self._template.render(chat)
        lost, finder = find_lost(chat, self._template), AnswerFinder(self._template, chat, text)
        restored = lost.reasoning if knows_reasoning(self._template) and not whole else set()
        apart = [] if whole else [t for t in chat.answers if t and (t in restored or not finder.follows_prompt(t))]
        records = [self._turn_alone(chat, turn, report) for turn in apart]
        together = [turn for turn in chat.answers if turn not in apart]
        if together or not apart:
            lost.refuse_parts()
            records.append(self._marked(text, self._spans(chat, together, finder, blocks, report)))
        report.counts[_APART] += len(records) > 1
        report.counts[_NO_REASONING] += not (lost.reasoning - restored).isdisjoint(chat.answers)
        report.counts[_BESIDE_CALL] += bool(lost.text_beside_calls)
        report.counts[SPELLED] += _QUOTE in text
        return records

    @functools.cached_property
    def markers(self) -> Collection[str]:
        """The special tokens that the template writes around the turns."""
        turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
        with refusals_ignored():
            return set(self._special.findall(self._template.render(Conversation(turns, []), ask=True)[0]))
        return set()

    @functools.cached_property
    def endings(self) -> Collection[str]:
        """The special tokens with which the template ends an answer, in the middle of a chat and at its end."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PROBE}]
        with refusals_ignored():
            _, *rests = self._template.render(Conversation(turns * 2, []))[0].split(PROBE)
            return {match[1] for rest in rests if (match := self._ending.match(rest))}
        return set()

    def _given(self, conversation: Conversation, report: Report, *, parse_special: bool = False) -> Conversation:
        """The conversation as the template gets it."""
        plain = fitted(conversation, self._template, report)
        quoted = plain if parse_special else Conversation(**{k: self._quote(v) for k, v in vars(plain).items()})
        if quoted != plain and self._template.render(quoted)[0].replace(_QUOTE, "") != self._template.render(plain)[0]:
            raise ValueError(
                "the chat template rewrites a special token inside a message; "
                "remove the token, or add `parse_special_tokens`"
            )
        return quoted

    def _prompt(self, chat: Conversation) -> str:
        find_lost(chat, self._template, ask=True).refuse_parts()
        return self._template.render(chat, ask=True)[0]

    def _spans(
        self, chat: Conversation, turns: Sequence[int], finder: AnswerFinder, blocks: list[Span], report: Report
    ) -> list[Span]:
        """Where the answers of `turns` lie in the chat's text. The template's generation blocks win, if it has any."""
        spans = []
        for turn in turns:
            start, prompted = finder.start(turn)
            spans.append((start, finder.end(turn, start, self._special, self.endings)))
            report.counts[_UNPROMPTED] += not prompted
        if len(spans) < sum(message["role"] == "assistant" for message in chat.messages):
            blocks = [block for block in blocks if any(block[0] < end and start < block[1] for start, end in spans)]
        return blocks or spans

    def _turn_alone(self, chat: Conversation, turn: int, report: Report) -> Marked:
        """The record of one answer: the prompt of sampling, and then the answer as a chat's last."""
        prompt = self._prompt(replace(chat, messages=chat.messages[:turn]))
        chat = replace(chat, messages=chat.messages[: turn + 1])
        text = self._template.render(chat)[0]
        lost, finder = find_lost(chat, self._template), AnswerFinder(self._template, chat, text)
        lost._replace(parts=[part for part in lost.parts if f"message {turn + 1} " in f"{part} "]).refuse_parts()
        start, _ = finder.start(turn)
        end = finder.end(turn, start, self._special, self.endings)
        end = self._past_ending(text, start, end, [match.span() for match in self._special.finditer(text)])
        answer = text[start:end]
        if turn in lost.reasoning and knows_reasoning(self._template):
            answer = with_reasoning(answer, chat.messages[turn], self._template)
        if text[:end] != prompt + answer:
            report.counts[_REPROMPTED] += 1
            prompt, answer = joined(prompt, answer)
        return self._marked(prompt + answer + text[end:], [(len(prompt), len(prompt) + len(answer))])

    def _marked(self, text: str, spans: Sequence[Span]) -> Marked:
        """A token that lies across the start or the end of an answer belongs to it."""
        special = [match.span() for match in self._special.finditer(text)]
        ids = self._encode(text)
        places = [place for place, id_ in enumerate(ids.tolist()) if id_ in self._special_ids]
        starts = [start for start, _ in special] if len(places) == len(special) else []

        def tokens_before(end: int) -> tuple[int, int]:
            """No token lies across a special one, so only the text from the last of those on is encoded again."""
            last = bisect.bisect_left(starts, end) - 1
            start, first = (starts[last], places[last]) if last >= 0 and special[last][1] <= end else (0, 0)
            within, touched = self._tokens_of(text[start:end], ids[first:])
            return first + within, first + touched

        mask = np.zeros(len(ids), bool)
        for start, end in spans:
            mask[tokens_before(start)[0] : tokens_before(self._past_ending(text, start, end, special))[1]] = True
        return ids, mask

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelled.sub(_QUOTE, value)
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        return list(map(self._quote, value)) if isinstance(value, list) else value

    def _past_ending(self, text: str, start: int, end: int, special: Sequence[Span]) -> int:
        """`end`, moved past the special token that ends the answer unless that is within it."""
        last = start + len(text[start:end].rstrip())
        before = bisect.bisect_left(special, (last,))
        if before and last <= special[before - 1][1]:
            return max(special[before - 1][1], end)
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
