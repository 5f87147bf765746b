"""Where an answer lies in the text of a chat.

Most templates do not say. It is found by writing the chat again, up to the answer or with a probe in it.
"""

import itertools
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from jsparse.data.chat.template import PROBE, ChatTemplate, Span
from jsparse.data.records.instructions import Conversation
from jsparse.data.records.messages import Message, function_of, reasoning_of, with_arguments

_CHECKED_ANSWERS = 8


class AnswerFinder:
    """Finds the answers of a `conversation` that `template` has written as `text`. Positions count characters."""

    def __init__(self, template: ChatTemplate, conversation: Conversation, text: str) -> None:
        self._template, self._conversation, self._text = template, conversation, text
        self._messages = conversation.messages
        self._prompt_ends: dict[int, int | None] = {}
        self._known: dict[int, Span] = {}
        if len(conversation.answers) > 2 * _CHECKED_ANSWERS:
            with suppress(ValueError):
                self._known = self._survey()

    def follows_prompt(self, turn: int) -> bool:
        """Tell whether the text before an answer is the prompt that sampling would give, if the template writes one."""
        if turn in self._known:
            return True
        self._prompt_ends[turn] = None
        with suppress(ValueError):
            prompt = self._render(self._messages[:turn], as_prompt=True)
            if not self._text.startswith(prompt):
                return False
            self._prompt_ends[turn] = len(prompt)
        return True

    def start(self, turn: int) -> tuple[int, bool]:
        """Return where the answer begins, and whether that is as in sampling: at the end of the generation prompt."""
        if turn in self._known:
            return self._known[turn][0], True
        end, has_prompt = self._prompt_end(turn), "add_generation_prompt" in self._template.words
        if end is not None and has_prompt:
            return end, True
        start = _shared_length(self._text, self._before_a_plain_answer(turn))
        if end is not None and not self._text[end:start].strip():
            start = end  # Blanks between the prompt and the answer are the model's to write.
        return start, not (has_prompt and turn)

    def end(self, turn: int, start: int, special: re.Pattern[str], endings: Collection[str]) -> int:
        """Return where the answer's own text ends, or if it has calls, the token that closes them."""
        if turn in self._known:
            return self._known[turn][1]
        probed = self._probed(turn)
        after = _after_probe(self._render(probed))
        end = len(self._text) - _shared_length(self._text[start:][::-1], after[::-1])
        if "tool_calls" not in self._messages[turn]:
            return end
        # What closes the calls is what follows their arguments whether or not the chat goes on.
        closing = after[: _shared_length(after, _after_probe(self._render(probed[: turn + 1])))].rstrip()
        tokens = list(special.finditer(closing))
        last = next((token for token in tokens if token[0] in endings), tokens[-1] if tokens else None)
        return max(end, len(self._text) - len(after) + (last.end() if last else len(closing)))

    def _before_a_plain_answer(self, turn: int) -> str:
        """Return the text up to an answer without calls in the place of `turn`.

        Some templates refuse a result that follows no call, and Mistral's a second answer before the user speaks.
        """

        def without_next(*roles: str) -> str:
            later = itertools.dropwhile(lambda message: message["role"] in roles, self._messages[turn + 1 :])
            messages = [*self._messages[:turn], {"role": "assistant", "content": PROBE}, *later]
            return self._render(messages).partition(PROBE)[0]

        with suppress(ValueError):
            return without_next("tool")
        return without_next("tool", "assistant")

    def _survey(self) -> dict[int, Span]:
        """Find a long chat's plain answers in one rendering, where finding each by itself would take two.

        It holds only if answers from all over the chat follow their prompts, each with the same text between the two.
        """
        turns = [turn for turn in self._conversation.answers if turn and self._is_plain(turn)]
        probed = list(self._messages)
        for turn in turns:
            probed[turn] = probed[turn] | {"content": PROBE + probed[turn]["content"] + PROBE}
        pieces = self._render(probed).split(PROBE)
        if len(turns) < _CHECKED_ANSWERS or len(pieces) != 2 * len(turns) + 1 or "".join(pieces) != self._text:
            return {}
        edges = list(itertools.accumulate(map(len, pieces[:-1])))
        spans = dict(zip(turns, zip(edges[::2], edges[1::2], strict=True), strict=True))
        checked = [*turns[:: len(turns) // _CHECKED_ANSWERS], turns[-1]]
        if not all(map(self.follows_prompt, checked)):
            return {}
        lead = self._text[self.start(turns[0])[0] : spans[turns[0]][0]]
        found = {turn: (start - len(lead), end) for turn, (start, end) in spans.items()}
        agrees = all(self.start(turn) == (found[turn][0], True) for turn in checked)
        return found if agrees and all(self._text.startswith(lead, start) for start, _ in found.values()) else {}

    def _is_plain(self, turn: int) -> bool:
        """Tell whether the turn answers the user with text alone, which no template has a reason to trim or to cut."""
        message, content = self._messages[turn], self._messages[turn]["content"]
        has_more = "tool_calls" in message or reasoning_of(message) or "</think>" in content
        return self._messages[turn - 1]["role"] == "user" and content == content.strip() and not has_more

    def _prompt_end(self, turn: int) -> int | None:
        if turn not in self._prompt_ends:
            self.follows_prompt(turn)
        if self._prompt_ends[turn] is not None:
            return self._prompt_ends[turn]
        with suppress(ValueError):
            if turn:  # Earlier turns may be written otherwise once more follow, so only what follows them is compared.
                probed = self._probed(turn - 1)
                prompt = _after_probe(self._render(probed[:turn], as_prompt=True))
                rest = _after_probe(self._render(probed))
                if rest.startswith(prompt) and self._text.endswith(rest[len(prompt) :]):
                    return len(self._text) - len(rest) + len(prompt)
        return None

    def _probed(self, turn: int) -> list[Message]:
        """Return the messages with a probe at the end of all that one turn says."""
        message = dict(self._messages[turn])
        if calls := message.get("tool_calls"):
            as_text = isinstance(function_of(calls[-1]).get("arguments"), str)
            message["tool_calls"] = [*calls[:-1], with_arguments(calls[-1], PROBE if as_text else {"key": PROBE})]
        if not calls or (message["content"].strip() and not self._speaks_after_results(turn)):
            message["content"] += PROBE
        return [*self._messages[:turn], message, *self._messages[turn + 1 :]]

    def _speaks_after_results(self, turn: int) -> bool:
        """Tell whether the template puts a tool's result, which must not train, between a turn's calls and its text."""
        messages = list(self._messages)
        if [message["role"] for message in messages[turn + 1 : turn + 2]] != ["tool"]:
            return False
        messages[turn : turn + 2] = [messages[turn + i] | {"content": f"{PROBE}{i}"} for i in range(2)]
        return f"{PROBE}0" in self._render(messages).partition(f"{PROBE}1")[2]

    def _render(self, messages: list[Message], *, as_prompt: bool = False) -> str:
        return self._template.render(replace(self._conversation, messages=messages), as_prompt=as_prompt)


def _after_probe(text: str) -> str:
    _, found, after = text.rpartition(PROBE)
    if not found:
        raise ValueError("the chat template leaves out the end of an answer; give a `chat_template` that writes it")
    return after


def _shared_length(text: str, start: str) -> int:
    """Count the characters with which both begin."""
    return len(start if text.startswith(start) else os.path.commonprefix([text, start]))  # noqa: RUF071
