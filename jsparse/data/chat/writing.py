"""From a conversation to the texts that train, and the spans in them that the assistant wrote."""

import bisect
import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jsparse.data.chat.answers import AnswerFinder
from jsparse.data.chat.fitting import find_lost, fit_to_template, join_to_prompt, restore_reasoning
from jsparse.data.chat.template import PROBE, ChatTemplate, Span, knows_reasoning
from jsparse.data.records.instructions import Conversation
from jsparse.data.records.messages import REASONING_KEYS, Message
from jsparse.data.report import Report

ESCAPE = "\ud800"
"""It stands before a special token that a message spells. It is a lone surrogate, which no checked text holds."""

SPELLED = "records that spell special tokens, which stay text unless `parse_special_tokens` is given"
_UNPROMPTED = "answers that do not follow the template's generation prompt, which sampling gives"
_REPROMPTED = (
    "answers that train after the generation prompt of sampling, which the template writes otherwise in a chat"
)
_APART = "chats that train as several records, as the template rewrites a turn once more follow"
_NO_REASONING = "chats whose reasoning the template leaves out, in some turns or in all"
_BESIDE_CALL = "chats in which the template leaves out the text beside a tool call"

MarkedText = tuple[str, list[Span]]
"""A text, and the span of each answer in it, with the special token that ends the answer."""
WrittenChat = tuple[list[MarkedText], dict[str, int], dict[str, bool]]
"""The records of one chat, and the counts and unused fields that it adds to a `Report`."""


def unescaped_specials(special_pattern: str) -> re.Pattern[str]:
    """Match the special tokens that the template wrote, and not those that a message spells."""
    return re.compile(f"(?<!{ESCAPE}){special_pattern}")


class ChatWriter:
    """Writes chats with one template. `special_pattern` matches any special token, as its one group."""

    def __init__(self, template: ChatTemplate, special_pattern: str) -> None:
        self._template = template
        self._spelled = re.compile(special_pattern)
        self._before_spelled = re.compile(f"(?={special_pattern})")
        self._special = unescaped_specials(special_pattern)
        self._ending = re.compile(rf"\s*?{special_pattern}")

    def prompt(self, messages: list[Message]) -> str:
        """Return the text up to where the next answer begins."""
        return self._prompt(self._prepared(Conversation(messages, []), Report(), parse_special=False))

    def write(self, conversation: Conversation, parse_special: bool, whole: bool) -> WrittenChat:
        """Return records in which each answer follows the prompt that sampling would give, and has its reasoning.

        Under most templates that is one record, the whole chat. An answer that the whole chat does not hold in that
        way gets a record of its own, unless `whole` is true.
        """
        report = Report()
        chat = self._prepared(conversation, report, parse_special=parse_special)
        text, blocks = self._template.render_with_blocks(chat)
        lost, finder = find_lost(chat, self._template), AnswerFinder(self._template, chat, text)
        restored = lost.reasoning if knows_reasoning(self._template.words) and not whole else set()
        separable = [] if whole else [turn for turn in chat.answers if turn > 0]
        alone = restored | self._without_a_stop(chat)
        apart = [turn for turn in separable if turn in alone or not finder.follows_prompt(turn)]
        records = [self._answer_alone(chat, turn, report) for turn in apart]
        together = [turn for turn in chat.answers if turn not in apart]
        if together or not apart:
            lost.refuse_parts()
            records.append((text, self._with_endings(text, self._spans(chat, together, finder, blocks, report))))
        report.counts[_APART] += len(records) > 1
        report.counts[_NO_REASONING] += not (lost.reasoning - restored).isdisjoint(chat.answers)
        report.counts[_BESIDE_CALL] += bool(lost.text_beside_calls)
        report.counts[SPELLED] += ESCAPE in text
        return records, report.counts, report.unused

    def markers(self) -> list[str]:
        """Return the special tokens that the template writes around the turns."""
        turns = [{"role": role, "content": "Hello"} for role in ("user", "assistant", "user")]
        with suppress(ValueError):
            return self._special.findall(self._template.render(Conversation(turns, []), as_prompt=True))
        return []

    def endings(self) -> list[str]:
        """Return the special tokens with which the template ends an answer, in the middle of a chat and at its end.

        One that also stands between an answer's reasoning and its text, as gpt-oss's `<|end|>` does, is left out.
        """
        return [token for token in self._endings if token == self._endings[-1] or token not in self._after_reasoning]

    def _without_a_stop(self, chat: Conversation) -> set[int]:
        """Return the answers that the whole chat ends with a token at which sampling does not stop."""
        if self.endings() == self._endings:
            return set()
        return {turn for turn, message in enumerate(chat.messages[:-1]) if "tool_calls" not in message}

    @functools.cached_property
    def _after_reasoning(self) -> list[str]:
        answer = {"role": "assistant", **dict.fromkeys(("content", *REASONING_KEYS), PROBE)}
        with suppress(ValueError):
            text = self._template.render(Conversation([{"role": "user", "content": "Hello"}, answer], []))
            return self._special.findall("".join(text.split(PROBE)[1:-1]))
        return []

    @functools.cached_property
    def _endings(self) -> list[str]:
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PROBE}]
        with suppress(ValueError):
            _, *after_answers = self._template.render(Conversation(turns * 2, [])).split(PROBE)
            return [match[1] for match in map(self._ending.match, after_answers) if match]
        return []

    def _prepared(self, conversation: Conversation, report: Report, *, parse_special: bool) -> Conversation:
        """Return the conversation as the template gets it."""
        plain = fit_to_template(conversation, self._template, report)
        escaped = plain if parse_special else Conversation(*map(self._escaped, vars(plain).values()))
        if escaped != plain and self._template.render(escaped).replace(ESCAPE, "") != self._template.render(plain):
            raise ValueError(
                "the chat template rewrites a special token inside a message; "
                "remove the token, or add `parse_special_tokens`"
            )
        return escaped

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, str):  # The search is many times faster than the substitution.
            return self._before_spelled.sub(ESCAPE, value) if self._spelled.search(value) else value
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return list(map(self._escaped, value)) if isinstance(value, list) else value

    def _prompt(self, chat: Conversation) -> str:
        find_lost(chat, self._template, as_prompt=True).refuse_parts()
        return self._template.render(chat, as_prompt=True)

    def _spans(
        self, chat: Conversation, turns: Sequence[int], finder: AnswerFinder, blocks: list[Span], report: Report
    ) -> list[Span]:
        """Return where the answers of `turns` lie in the text. The template's generation blocks win, if it has any."""
        spans = []
        for turn in turns:
            start, prompted = finder.start(turn)
            spans.append((start, finder.end(turn, start, self._special, self._endings)))
            report.counts[_UNPROMPTED] += not prompted
        if len(spans) < sum(message["role"] == "assistant" for message in chat.messages):
            blocks = [block for block in blocks if any(block[0] < end and start < block[1] for start, end in spans)]
        return blocks or spans

    def _answer_alone(self, chat: Conversation, turn: int, report: Report) -> MarkedText:
        """Return the record of one answer: the prompt of sampling, and then the answer as a chat's last."""
        prompt = self._prompt(replace(chat, messages=chat.messages[:turn]))
        chat = replace(chat, messages=chat.messages[: turn + 1], answers=[turn])
        text = self._template.render(chat)
        lost, finder = find_lost(chat, self._template), AnswerFinder(self._template, chat, text)
        lost.refuse_parts(of_turn=turn)
        start, _ = finder.start(turn)
        [(_, end)] = self._with_endings(text, [(start, finder.end(turn, start, self._special, self._endings))])
        answer = text[start:end]
        if turn in lost.reasoning and knows_reasoning(self._template.words):
            answer = restore_reasoning(answer, chat.messages[turn], self._template)
        if text[:end] != prompt + answer:
            report.counts[_REPROMPTED] += 1
            prompt, answer = join_to_prompt(prompt, answer)
        text = prompt + answer + text[end:]
        return text, self._with_endings(text, [(len(prompt), len(prompt) + len(answer))])

    def _with_endings(self, text: str, spans: Sequence[Span]) -> list[Span]:
        """Move the end of each span past the special token that ends the answer, unless that is within it."""
        specials = [match.span() for match in self._special.finditer(text)]
        extended = []
        for start, end in spans:
            last = start + len(text[start:end].rstrip())
            before = bisect.bisect_left(specials, (last,))
            if before and last <= specials[before - 1][1]:
                end = max(specials[before - 1][1], end)
            elif ending := self._ending.match(text, end):
                end = ending.end()
            extended.append((start, end))
        return extended
