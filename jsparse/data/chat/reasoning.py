"""Putting an answer's reasoning behind the prompt of sampling, where a template does not write the two together."""

import re

from jsparse.data.chat.template import ChatTemplate
from jsparse.data.records.messages import Message, reasoning_of
from jsparse.data.tally import Ambiguous

_OPEN, _CLOSE = "<think>", "</think>"
_OPENER = re.compile(rf"\s*{_OPEN}\s*")


def knows_reasoning(template: ChatTemplate) -> bool:
    """Whether the template is that of a model which reasons."""
    return bool(template.words & {"think", "reasoning_content", "reasoning", "thinking", "thought"})


def with_reasoning(answer: str, message: Message, template: ChatTemplate) -> str:
    """`answer`, from which the template has dropped the reasoning of `message`, with that before it again."""
    if "think" not in template.words:
        raise _lost("the chat template leaves out the reasoning even of a last answer")
    rest = answer.rpartition(_CLOSE)[2].lstrip()
    if reasoning := reasoning_of(message):
        return f"{_OPEN}\n{reasoning.strip()}\n{_CLOSE}\n\n{rest}"
    thought, _, said = message["content"].rpartition(_CLOSE)
    opener = "" if _OPENER.match(thought) else f"{_OPEN}\n"
    return f"{opener}{thought}{_CLOSE}{said.removesuffix(said.lstrip())}{rest}"


def joined(prompt: str, answer: str) -> tuple[str, str]:
    """The prompt and the answer, such that reasoning is opened once and closed once.

    An answer without reasoning follows an empty block that carries no loss, so the model is not taught to skip it.
    """
    thought, closed, said = answer.partition(_CLOSE)
    thought = thought[opener.end() :] if (opener := _OPENER.match(thought)) else thought
    if prompt.rstrip().endswith(_OPEN):
        return (prompt, thought + closed + said) if closed else (f"{prompt}\n{_CLOSE}\n\n", answer.lstrip())
    if closed and prompt.rstrip().endswith(_CLOSE):
        if thought.strip():
            raise _lost("the template's generation prompt turns reasoning off, and the answer has some")
        return prompt, said.lstrip()
    return prompt, answer


def _lost(cause: str) -> Ambiguous:
    return Ambiguous(
        f"{cause}; give a `chat_template` that writes it, or train on the chat as it is with `whole_chats`"
    )
