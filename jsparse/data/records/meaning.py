"""From a record of any container to what it teaches: a text, token ids, or an instruction."""

from typing import Any

from jsparse.config.data import CHAT_FIELDS, MASK_FIELDS, SHAPES
from jsparse.data.records.columns import Columns, is_filled
from jsparse.data.records.instructions import Instruction, Labelled, parse_alpaca, parse_instruction
from jsparse.data.records.token_lists import as_ids, parse_tokens
from jsparse.data.records.unused_fields import check_preference, check_unused
from jsparse.data.records.values import check_whole, from_json, shown, truth
from jsparse.data.tally import Tally

Content = str | list[int] | Instruction


def parse_record(record: Any, columns: Columns, tally: Tally) -> list[Content]:
    """One content; several for a packed row; none for a record that is labelled as a bad example."""
    if not isinstance(record, dict):
        return _text_or_ids(record, {}, "the record", ", and write one record on each line")
    fields, others = columns.split(record)
    check_preference(record, others)
    nulls = [name for name in fields if fields[name] is None or (name in CHAT_FIELDS and fields[name] == "")]
    given = {name: fields[name] for name in fields if name not in nulls}
    fields = dict(given)
    if not (contents := _take_contents(fields, columns.text_field)):
        raise _lack(record, fields, nulls, columns.text_field)
    if mark := _take_false_mark(fields, is_instruction=isinstance(contents[0], Instruction)):
        tally.counts[f"records whose {mark!r} is false skipped"] += 1
        return []
    unused = {name: record[name] for name in others} | {
        name: fields[name] for name in fields if is_filled(fields[name])
    }
    if unused and not isinstance(contents[0], list | Labelled):
        read = {name: given[name] for name in given if name not in fields}
        check_unused(contents[0], unused, read, form_chosen=columns.decides_form)
    tally.unused(unused)
    return contents


def _take_false_mark(fields: dict[str, Any], *, is_instruction: bool) -> str | None:
    """The field that marks the record as a bad example, if one does. A `label` that is a number may be a class."""
    if is_instruction and str(fields.get("label")).strip().lower() in ("true", "false"):  # noqa: SIM102
        if not truth(fields.pop("label")):
            return "label"
    if not is_filled(tag := fields.pop("kto_tag", None)):
        return None
    if truth(tag) is None:
        raise ValueError(f"'kto_tag' is {shown(tag)}; give true or false")
    return None if truth(tag) else "kto_tag"


def _take_contents(fields: dict[str, Any], text_field: str) -> list[Content]:
    """Removes from `fields` what it reads. Of several forms, that wins which says most about the loss."""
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
    for name in found:
        raise ValueError(f"the field {name!r} is {shown(fields[name])}, not a list of token ids; mend or remove it")
    return []


def _text_or_ids(value: Any, fields: dict[str, Any], what: str, mend: str = "") -> list[Content]:
    if (ids := as_ids(value)) is not None:
        return [*parse_tokens(fields, ids)]
    if not isinstance(value, str):
        raise ValueError(f"{what} is {shown(value)}, neither text nor a list of token ids; mend or remove it{mend}")
    check_whole(value)
    return [value]


def _lack(record: dict[str, Any], fields: dict[str, Any], nulls: list[str], text_field: str) -> ValueError:
    """The error for a record of no known kind. The kind of which it has most is taken to be meant."""
    shapes = [shape for shape in SHAPES if {*fields, *nulls}.intersection(shape)] or [("text",)]
    missing = next(name for name in max(shapes, key=lambda s: len(fields.keys() & s)) if name not in fields)
    name = text_field if missing == "text" else missing
    if missing in nulls:
        return ValueError(f"the field {name!r} is null; mend or remove it")
    return ValueError(
        f"there is no field {name!r}, only {[key[:40] for key in record if record[key] is not None][:10]}; "
        "name the right one with `text_field`, or map them as in `columns` instruction=question output=answer"
    )
