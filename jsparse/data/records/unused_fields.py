"""Fields that a record's form has no place for, but which would change what it teaches."""

import re
from collections.abc import Mapping
from typing import Any

from jsparse.config.data import SYSTEM_FIELDS
from jsparse.data.records.columns import folded
from jsparse.data.records.instructions import Completion, Conversation
from jsparse.data.records.values import truth
from jsparse.data.tally import Ambiguous

_PASSAGES = ("input", "context")
_QUESTIONS = ("text", "question", "instruction")
_TARGETS = ("label", "summary")
_ANSWERS = ("completion", "output", "response", "answer", "target", "highlights", "translation")
_VERDICT = re.compile(
    r"(in|un|not|non)?(good|bad|poor|correct|wrong|chosen|(accept|reject|approv|preferr)(ed|able)?|desirable|safe"
    r"|harm(ful|less)|helpful|toxic|valid|hallucinat\w+|pos(itive)?|neg(ative)?|pass(ed)?|fail(ed)?|yes|no|ok)"
)
_WEIGHTS = ("weight", "loss_weight", "sample_weight")

WATCHED = (*_TARGETS, *_ANSWERS, *_WEIGHTS, "question", "chosen", "rejected")
"""The fields without a meaning whose values these checks read."""


def check_preference(record: Mapping[str, Any], others: list[str]) -> None:
    """Refuse a record with a chosen and a rejected answer. `others` are its fields that have no meaning."""
    chosen, rejected = ([name for name in others if side in folded(name).split("_")] for side in ("chosen", "rejected"))
    if chosen and rejected and not isinstance(record[chosen[0]], bool | int | float):
        raise Ambiguous(
            f"it is preference data, with {chosen[0][:40]!r} and {rejected[0][:40]!r}, and jsparse trains on single "
            "answers; to train on the chosen ones, make each the last turn of its chat or give `columns` "
            "completion=chosen, or leave both fields out with `ignore_fields`"
        )


def check_unused(
    content: str | Completion | Conversation, unused: Mapping[str, Any], read: Mapping[str, Any], *, form_chosen: bool
) -> None:
    """Refuse a text or an instruction that has such a field among `unused`. `read` are the fields that it uses."""
    needed = [*SYSTEM_FIELDS, *_PASSAGES, *(() if form_chosen else _TARGETS)]
    if isinstance(content, Conversation) and content.messages and content.messages[-1]["role"] == "user":
        needed += [*_ANSWERS, "chosen"]
    elif any(folded(name) == "label" and _is_topic(value) for name, value in unused.items()):
        needed = [name for name in needed if name != "label"]
    if not form_chosen:
        needed += _further_questions(unused, read)
    for name, value in unused.items():
        meaning = folded(name)
        if isinstance(content, str):
            if meaning in (*_TARGETS, *_ANSWERS, "context") and not form_chosen and not _is_within(value, read):
                raise Ambiguous(
                    f"only its text would train, and not {name!r}; to learn that field, give `columns` "
                    f"instruction=text output={name}, and for the text alone `columns` text=text"
                )
        elif meaning == "label" and truth(value) is not None:
            raise Ambiguous(
                f"its {name!r} of {value} may be a class, or may mark a good or a bad answer; to skip the records "
                f"with 0, give `columns` kto_tag={name}, and to train on all `ignore_fields` {name}"
            )
        elif meaning in _WEIGHTS and not truth(value):
            raise Ambiguous(
                f"its {name!r} is {value!s:.40}, and a record trains fully or not; to skip the records with 0, "
                f"give `columns` kto_tag={name}, and to train on all alike `ignore_fields` {name}"
            )
        elif meaning in needed and not _is_within(value, read):
            raise Ambiguous(
                f"it would train without its {name!r}, for which it has no place; write that into the messages, "
                f"give it a meaning with `columns`, or leave it out with `ignore_fields` {name}"
            )


def _is_topic(label: Any) -> bool:
    """Whether a label sorts an answered record, as "billing" does. A number or a word such as "bad" may judge it."""
    if not isinstance(label, str):
        return False
    words = re.findall(r"[^\W\d_]+", label.casefold())
    return bool(words) and not any(map(_VERDICT.fullmatch, words))


def _further_questions(unused: Mapping[str, Any], read: Mapping[str, Any]) -> list[str]:
    """The fields that may be a part of what a pair asks. One that quotes the question only writes the record out."""
    if not isinstance(asked := read.get("instruction", read.get("prompt")), str):
        return []
    texts = {folded(name): value for name, value in unused.items() if isinstance(value, str)}
    return [name for name in _QUESTIONS if name in texts and asked.strip() not in texts[name]]


def _is_within(value: Any, read: Any) -> bool:
    """Whether `value` is a text that the record repeats, as data sets keep the parts from which they built it."""
    if isinstance(read, str):
        return isinstance(value, str) and len(value.split()) > 1 and value.strip() in read
    parts = read.values() if isinstance(read, Mapping) else read if isinstance(read, list) else ()
    return any(part == value or _is_within(value, part) for part in parts)
