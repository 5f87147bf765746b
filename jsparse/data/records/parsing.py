"""From a record to what it teaches: a text, token ids, or an instruction.

A record is refused if its form has no place for a field that would change what it teaches.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jsparse.config.data import CHAT_FIELDS, LABEL, MASK_FIELDS, PASSAGE_FIELDS, RECORD_FORMS, SIDES, SYSTEM_FIELDS
from jsparse.data.records.columns import Columns, folded, is_filled
from jsparse.data.records.instructions import (
    Completion,
    Conversation,
    Instruction,
    Scored,
    parse_alpaca,
    parse_instruction,
)
from jsparse.data.records.preferences import PROMPT_FIELDS, Side, parse_pair
from jsparse.data.records.token_lists import as_ids, parse_tokens
from jsparse.data.records.values import as_number, check_whole, from_json, shown, truth
from jsparse.data.report import Ambiguous, Report, is_bookkeeping

Content = str | list[int] | Instruction | Scored

_QUESTIONS = ("text", "question", "instruction")
_TARGETS = ("label", "summary")
_ANSWERS = ("completion", "output", "response", "answer", "target", "highlights", "translation")
_VERDICT = re.compile(
    r"(in|un|not|non)?(good|bad|poor|correct|wrong|chosen|(accept|reject|approv|preferr)(ed|able)?|desirable|safe"
    r"|harm(ful|less)|helpful|toxic|valid|hallucinat\w+|pos(itive)?|neg(ative)?|pass(ed)?|fail(ed)?|yes|no|ok)"
)
_WEIGHTS = ("weight", "loss_weight", "sample_weight")

WATCHED = (*_TARGETS, *_ANSWERS, *_WEIGHTS, "question")
"""The fields without a meaning whose values these checks read."""


def parse_record(record: Any, columns: Columns, report: Report) -> list[Content]:
    """Return what a record teaches. A packed row gives several contents, and a bad example gives none."""
    if not isinstance(record, dict):
        return _text_or_ids(record, {}, "the record", ", and write one record on each line")
    fields, others = columns.split(record)
    if not fields.keys() >= set(SIDES):
        _check_preference(record, others)
    nulls = [name for name in fields if fields[name] is None or (name in CHAT_FIELDS and fields[name] == "")]
    given = {name: fields[name] for name in fields if name not in nulls}
    fields = dict(given)
    unused = {name: record[name] for name in others}
    if _is_pair(given, nulls, columns):
        chosen, rejected = _take_pair(fields, unused, nulls)
        first: Content = chosen
        contents = _of_pair(Scored(chosen, {LABEL: 1}, rejected), columns.objective, report)
    else:
        contents = _take_contents(fields, columns.text_field)
        if not contents:
            raise _missing_field(record, fields, nulls, columns.text_field)
        first = contents[0]
        if columns.objective == "kto":
            contents = _with_verdict(contents, fields)
        elif columns.objective == "custom" and isinstance(first, Instruction):
            numbers = _take_numbers(fields, unused)
            contents = [Scored(content, numbers) for content in contents if isinstance(content, Instruction)]
    if mark := _take_false_mark(fields, is_instruction=isinstance(first, Instruction)):
        report.counts[f"records whose {mark!r} is false skipped"] += 1
        return []
    unused |= {name: value for name, value in fields.items() if is_filled(value)}
    if unused and isinstance(first, str | Completion | Conversation):
        read = {name: given[name] for name in given if name not in fields}
        _check_unused(first, unused, read, form_chosen=columns.decides_form)
    report.note_unused(unused)
    return contents


def _is_pair(given: Mapping[str, Any], nulls: list[str], columns: Columns) -> bool:
    """Tell whether the record sets two answers against each other. Beside an answer, two numbers are only its votes."""
    if any(folded(name) in SIDES and field not in SIDES for name, field in columns.chosen.items()):
        return False  # The user has given one of the two another meaning.
    sides = [given[side] for side in SIDES if side in given]
    has_both = set(SIDES) <= {*given, *nulls}
    if not (has_both or any(map(is_filled, sides))):
        return False
    if has_both and any(as_number(side) is None for side in sides if is_filled(side)):
        named = set(columns.chosen.values()) & {"text", "completion", "output", "response"}
        if named:
            raise Ambiguous(
                f"it has a 'chosen' and a 'rejected' answer, and `columns` names its {min(named)}; to train on the "
                "pair leave that out, and for that field alone add `ignore_fields` chosen rejected"
            )
        return True
    return not _has_one_answer(given)


def _has_one_answer(given: Mapping[str, Any]) -> bool:
    contents = _take_contents(dict(given), "text")
    return bool(contents) and not (isinstance(contents[0], Conversation) and not contents[0].answers)


def _take_pair(fields: dict[str, Any], unused: dict[str, Any], nulls: list[str]) -> tuple[Side, Side]:
    """Parse a pair, whose prompt may also be called a question."""
    question = next((name for name in unused if folded(name) == "question"), None)
    if question is not None and not fields.keys() & PROMPT_FIELDS:
        fields["instruction"] = unused.pop(question)
    rest = unused | {name: fields[name] for name in fields if name not in SIDES and is_filled(fields[name])}
    pair = parse_pair(fields, [name for name in rest if as_number(rest[name]) is None and not is_bookkeeping(name)])
    lost = [name for name in PROMPT_FIELDS if name in nulls]
    if lost and isinstance(pair[0], Completion) and pair[0].is_one_text:  # Two answers may begin alike by chance.
        raise ValueError(f"the field {lost[0]!r} is null; mend or remove it")
    return pair


def _of_pair(pair: Scored, objective: str, report: Report) -> list[Content]:
    assert pair.rejected is not None
    if objective == "sft":
        report.counts["pairs of which only the chosen answer is taken"] += 1
        return [pair.instruction]
    if objective == "kto":
        return [Scored(pair.instruction, {LABEL: 1}), Scored(pair.rejected, {LABEL: 0})]
    if objective == "custom":
        raise Ambiguous(
            "it has a 'chosen' and a 'rejected' answer, and `loss` takes one answer a record; leave out `loss` for "
            "DPO, or give each answer a record with a number of its own"
        )
    return [pair]


def _with_verdict(contents: list[Content], fields: dict[str, Any]) -> list[Content]:
    """Return the one answer in `contents` with its label. That of a chat judges what follows the user's last turn."""
    answer, name = contents[0], "kto_tag" if is_filled(fields.get("kto_tag")) else LABEL
    if len(contents) > 1 or not isinstance(answer, Instruction):
        raise ValueError("`objective` kto needs a prompt and one answer; give a chat, or 'prompt' and 'completion'")
    if not is_filled(fields.get(name)):
        raise ValueError("it has no 'label' for `objective` kto; give true or false, or `columns` label=YOUR_NAME")
    if truth(fields[name]) is None:
        raise ValueError(f"its {name!r} is {shown(fields[name])}; give true or 1 for a good answer, else false or 0")
    if isinstance(answer, Conversation):
        asked = max((i for i, turn in enumerate(answer.messages) if turn["role"] == "user"), default=-1)
        answer = replace(answer, answers=[turn for turn in answer.answers if turn > asked])
    return [Scored(answer, {LABEL: float(bool(truth(fields.pop(name))))})]


def _take_numbers(*groups: dict[str, Any]) -> dict[str, float]:
    """Remove the numeric fields from `groups`, and return them."""
    numbers = {}
    for fields in groups:
        for name, value in list(fields.items()):
            number = as_number(value)
            if number is not None and name not in (*SYSTEM_FIELDS, *PASSAGE_FIELDS):
                numbers[name] = number
                del fields[name]
    return numbers


def _take_false_mark(fields: dict[str, Any], *, is_instruction: bool) -> str | None:
    """Return the field that marks the record as a bad example, if any. A numeric `label` may be a class."""
    has_verdict = is_instruction and str(fields.get("label")).strip().lower() in ("true", "false")
    if has_verdict and not truth(fields.pop("label")):
        return "label"
    tag = fields.pop("kto_tag", None)
    if not is_filled(tag):
        return None
    if truth(tag) is None:
        raise ValueError(f"'kto_tag' is {shown(tag)}; give true or false")
    return None if truth(tag) else "kto_tag"


def _take_contents(fields: dict[str, Any], text_field: str) -> list[Content]:
    """Parse `fields`, and remove those that are read. Of several forms, the one that says most about the loss wins."""
    found = {name: as_ids(from_json(fields[name])) for name in ("tokens", "input_ids") if name in fields}
    name, ids = next(((name, ids) for name, ids in found.items() if ids is not None), ("", None))
    if ids and any(isinstance(from_json(fields.get(mark)), list) for mark in ("labels", *MASK_FIELDS)):
        fields.pop("text", None)
    elif instruction := parse_instruction(fields):
        return [instruction]
    elif alpaca := parse_alpaca(fields):
        return [alpaca]
    elif "text" in fields:
        return _text_or_ids(fields.pop("text"), fields, f"the field {text_field!r}")
    if ids is not None:
        del fields[name]
        return [*parse_tokens(fields, ids)]
    if found:
        name = next(iter(found))
        raise ValueError(f"the field {name!r} is {shown(fields[name])}, not a list of token ids; mend or remove it")
    return []


def _text_or_ids(value: Any, fields: dict[str, Any], what: str, mend: str = "") -> list[Content]:
    ids = as_ids(value)
    if ids is not None:
        return [*parse_tokens(fields, ids)]
    if not isinstance(value, str):
        raise ValueError(f"{what} is {shown(value)}, neither text nor a list of token ids; mend or remove it{mend}")
    check_whole(value)
    return [value]


def _missing_field(record: dict[str, Any], fields: dict[str, Any], nulls: list[str], text_field: str) -> ValueError:
    """Return the error for a record of no known form. The form of which it has most is taken to be meant."""
    forms = [form for form in RECORD_FORMS if {*fields, *nulls}.intersection(form)] or [("text",)]
    missing = next(name for name in max(forms, key=lambda s: len(fields.keys() & s)) if name not in fields)
    name = text_field if missing == "text" else missing
    if missing in nulls:
        return ValueError(f"the field {name!r} is null; mend or remove it")
    present = [key[:40] for key in record if record[key] is not None][:10]
    mend = f"name the right one, as in `columns` {missing}=YOUR_NAME"
    if missing == "text":
        mend = "name the right one with `text_field`, or map them as in `columns` instruction=question output=answer"
    return ValueError(f"there is no field {name!r}, only {present}; {mend}")


def _check_preference(record: Mapping[str, Any], others: list[str]) -> None:
    """Refuse a pair whose answers have other names. `others` are the record's fields that have no meaning."""
    chosen, rejected = ([name for name in others if side in folded(name).split("_")] for side in ("chosen", "rejected"))
    if chosen and rejected and not isinstance(record[chosen[0]], bool | int | float):
        raise Ambiguous(
            f"it may be preference data; to train on its pair, give `columns` chosen={chosen[0][:40]} "
            f"rejected={rejected[0][:40]}, or leave both fields out with `ignore_fields`"
        )


def _check_unused(
    content: str | Completion | Conversation, unused: Mapping[str, Any], read: Mapping[str, Any], *, form_chosen: bool
) -> None:
    """Refuse a record if one of `unused` would change what it teaches. `read` are the fields that it uses."""
    needed = [*SYSTEM_FIELDS, *PASSAGE_FIELDS, *(() if form_chosen else _TARGETS)]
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
    """Tell whether a label names a topic, as "billing" does. A number or a word such as "bad" may be a verdict."""
    if not isinstance(label, str):
        return False
    words = re.findall(r"[^\W\d_]+", label.casefold())
    return bool(words) and not any(map(_VERDICT.fullmatch, words))


def _further_questions(unused: Mapping[str, Any], read: Mapping[str, Any]) -> list[str]:
    """Return the fields that may be part of what a pair asks. One that quotes the question only repeats it."""
    asked = read.get("instruction", read.get("prompt"))
    if not isinstance(asked, str):
        return []
    texts = {folded(name): value for name, value in unused.items() if isinstance(value, str)}
    return [name for name in _QUESTIONS if name in texts and asked.strip() not in texts[name]]


def _is_within(value: Any, read: Any) -> bool:
    """Tell whether `value` is a text that the record repeats, as data sets keep the parts from which they built it."""
    if isinstance(read, str):
        return isinstance(value, str) and len(value.split()) > 1 and value.strip() in read
    parts = list(read.values()) if isinstance(read, Mapping) else read
    return isinstance(parts, list) and any(part == value or _is_within(value, part) for part in parts)
