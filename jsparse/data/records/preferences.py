"""Records with a chosen and a rejected answer, in the layouts that data sets use.

As in `instructions`, the parser takes a record's fields, without nulls, and removes those that it reads.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jsparse.config.data import CHAT_FIELDS, SIDES
from jsparse.data.records.instructions import (
    Completion,
    Conversation,
    conversation_of,
    parse_alpaca,
    parse_instruction,
    question_and_answer,
)
from jsparse.data.records.messages import Message, clean_messages
from jsparse.data.records.values import as_text, check_whole, from_json, shown
from jsparse.data.report import Ambiguous

Side = Completion | Conversation

PROMPT_FIELDS = (*CHAT_FIELDS, "prompt", "instruction")
EQUAL_ANSWERS = "its chosen and rejected answers are the same; mend or remove it"

_TWO_PROMPTS = "its chosen and rejected answers have different prompts, {}; give both the same one"
_NAME_THE_PROMPT = "give it a 'prompt', or name that as in `columns` prompt=YOUR_NAME"
_TOOL_ROLES = {"tool", "function", "ipython"}
_LAST_WORD = re.compile(r"\s+\S{0,20}\Z")
_LATER_ANSWER = re.compile(r"\n\s*Assistant:")


def parse_pair(fields: dict[str, Any], unread: Sequence[str]) -> tuple[Side, Side]:
    """Return the chosen and the rejected answer, each with the prompt. The `unread` fields might hold that."""
    answers = [_answer(fields.pop(side, None), side) for side in SIDES]
    if "input" in fields and not fields.keys() & PROMPT_FIELDS:
        fields["instruction"] = fields.pop("input")
    prompts = {name: _text_or_turns(fields[name], name) for name in PROMPT_FIELDS if name in fields}
    if any(isinstance(value, list) for value in (*answers, *prompts.values())):
        return _chats(fields, prompts, answers)
    texts = list(map(str, answers))
    if texts[0].strip() == texts[1].strip():
        raise ValueError(EQUAL_ANSWERS)
    if prompts:
        first = _with_prompt(dict(fields), texts[0])
        return first, _with_prompt(fields, texts[1])
    if unread:
        names = [name[:40] for name in unread[:10]]
        raise Ambiguous(
            f"it is a pair with no 'prompt'; if that is its {names[0]!r}, give `columns` prompt={names[0]}, "
            f"and if both texts begin with it, `ignore_fields` {' '.join(names)}"
        )
    return _continuations(*texts)


def _answer(value: Any, side: str) -> str | list[Message]:
    answer = "" if value is None else _text_or_turns(value, side)
    if not (answer.strip() if isinstance(answer, str) else answer):
        raise _empty(side)
    return answer


def _empty(side: str) -> ValueError:
    return ValueError(f"its {side} answer is empty or missing; mend or remove it")


def _text_or_turns(value: Any, name: str) -> str | list[Message]:
    """Read a text, a message or several. A table holds messages as JSON, and any other JSON in a text stays text."""
    parsed = from_json(value)
    turns = [parsed] if isinstance(parsed, Mapping) else parsed
    are_turns = isinstance(turns, list) and bool(turns) and all(map(_is_turn, turns))
    if are_turns or name in CHAT_FIELDS or isinstance(value, list | Mapping):
        try:
            return clean_messages(turns)
        except ValueError as error:
            raise ValueError(f"in {name!r}, {error}") from None
    text = as_text(value)
    if not isinstance(text, str):
        raise ValueError(f"{name!r} is {shown(value)}; give a text or a list of messages")
    check_whole(text)
    return text


def _is_turn(value: Any) -> bool:
    keys = value.keys() if isinstance(value, Mapping) else set()
    return {"role", "content"} <= keys or {"role", "tool_calls"} <= keys or {"from", "value"} <= keys


def _with_prompt(fields: dict[str, Any], answer: str) -> Side:
    """Read a text as the completion of `prompt`, or else as the output of `instruction`."""
    name = "completion" if "prompt" in fields else "output"
    unused = {name: fields[name]} if name in fields else {}
    fields[name] = answer
    side = parse_instruction(fields) or parse_alpaca(fields)
    fields |= unused
    assert side is not None
    return side


def _continuations(chosen: str, rejected: str) -> tuple[Side, Side]:
    """Cut two texts before the word in which they part. What else they share cancels in the margin."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
    last_word = _LAST_WORD.search(shared, max(len(shared) - 64, 0))
    prompt = shared[: last_word.start()] if last_word else shared
    answers = chosen[len(prompt) :], rejected[len(prompt) :]
    if not prompt.strip():
        raise ValueError(f"its chosen and rejected texts do not begin with the same prompt; {_NAME_THE_PROMPT}")
    if all(map(_LATER_ANSWER.search, (chosen[len(shared) :], rejected[len(shared) :]))):
        raise ValueError(_TWO_PROMPTS.format(f"which part at {shown(answers[0])} and {shown(answers[1])}"))
    for side, answer in zip(SIDES, answers, strict=True):
        if not answer.strip():
            raise _empty(side)
    return Completion(prompt, answers[0], is_one_text=True), Completion(prompt, answers[1], is_one_text=True)


def _chats(
    fields: dict[str, Any], prompts: Mapping[str, str | list[Message]], answers: Sequence[str | list[Message]]
) -> tuple[Side, Side]:
    """Return two chats that are alike up to an answer. Only what follows that carries a loss."""
    turns = [[{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer for answer in answers]
    before = _turns_before(fields, prompts, turns)
    chats = [before + own for own in turns]
    first = next((i for i, (a, b) in enumerate(zip(*chats, strict=False)) if a != b), min(map(len, chats)))
    if chats[0] == chats[1]:
        raise ValueError(EQUAL_ANSWERS)
    _check_one_prompt(chats, first)
    if not first:
        raise ValueError(f"its chosen and rejected answers follow no prompt; {_NAME_THE_PROMPT}")
    sides = conversation_of(dict(fields), chats[0], first), conversation_of(fields, chats[1], first)
    for name, side in zip(SIDES, sides, strict=True):
        if not side.answers:
            raise _empty(name)
    return sides


def _check_one_prompt(chats: Sequence[list[Message]], first: int) -> None:
    """Refuse two chats that do not part at an answer, at turn `first`, or that later ask different things."""
    for index, (chosen, rejected) in enumerate(zip(*chats, strict=False)):
        roles = {chosen["role"], rejected["role"]}
        may_differ = roles == {"assistant"} if index == first else "assistant" in roles or roles <= _TOOL_ROLES
        if chosen != rejected and not may_differ:
            raise ValueError(_TWO_PROMPTS.format(f"which part at message {index + 1}"))


def _turns_before(
    fields: dict[str, Any], prompts: Mapping[str, str | list[Message]], turns: Sequence[list[Message]]
) -> list[Message]:
    """Return the turns that the prompt adds before both `turns`. Whole chats may have it beside them once more."""
    if not prompts:
        return []
    name, prompt = next(iter(prompts.items()))
    is_system = isinstance(prompt, list) and all(turn["role"] == "system" for turn in prompt)
    if all(own[0]["role"] != "assistant" for own in turns) and not (is_system and turns[0][0]["role"] != "system"):
        for name, prompt in prompts.items():
            if not any(_repeats(own, prompt) for own in turns):
                raise ValueError(
                    f"its {name!r} and the chats of its answers have different prompts; mend it, or leave that field "
                    f"out with `ignore_fields` {name}"
                )
            del fields[name]
        return []
    del fields[name]
    if isinstance(prompt, str):
        return question_and_answer(prompt, "", fields).messages[:-1]
    if prompt[-len(turns[0]) :] == turns[0]:  # This is the whole chat of the chosen answer.
        prompt = prompt[: -len(turns[0])]
    if prompt and prompt[-1]["role"] == "assistant":
        raise ValueError(f"its {name!r} ends with an answer; end it with the turn that the two answers reply to")
    return prompt


def _repeats(chat: list[Message], prompt: str | list[Message]) -> bool:
    if isinstance(prompt, str):
        return any(prompt.strip() in turn["content"] for turn in chat)
    return chat[: len(prompt)] == prompt
