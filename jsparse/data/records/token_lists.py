"""Records of token ids, with the padding, loss marks and packing that Transformers and TRL write beside them."""

import itertools
from typing import Any

from jsparse.config.data import MASK_FIELDS
from jsparse.data.records.instructions import Labelled
from jsparse.data.records.values import from_json, shown, without_nulls

NO_LOSS = -100


def as_ids(value: Any) -> list[int] | None:
    """Return `value`, if it is a list of whole numbers. Data frames write them as 7.0."""
    if not isinstance(value, list):
        return None
    whole = all(type(id_) is int or (isinstance(id_, float) and id_.is_integer()) for id_ in value)
    return list(map(int, value)) if whole else None


def parse_tokens(fields: dict[str, Any], ids: list[int]) -> list[list[int] | Labelled]:
    """Return the example in `ids` without padding, or several if packed. What is read is removed from `fields`."""
    attention, labels = _take(fields, "attention_mask", ids), _take(fields, "labels", ids)
    masks = without_nulls({name: _take(fields, name, ids) for name in MASK_FIELDS})
    kept = [i for i in range(len(ids)) if attention is None or attention[i]]
    examples = _unpack(fields, ids, kept, attention)
    if labels is None and not masks:
        return [[ids[i] for i in indices] for indices in examples]
    labels = labels or ids
    for i in kept:
        if not 0 <= ids[i] < 2**31 or labels[i] not in (ids[i], NO_LOSS):
            raise ValueError(
                f"the id {shown(ids[i])} has the label {shown(labels[i])}; give ids of the vocabulary, and as 'labels' "
                f"the same ids, unshifted, or {NO_LOSS}"
            )
    for name, mask in masks.items():
        if others := set(mask) - {0, 1}:
            raise ValueError(f"{name!r} holds {shown(others.pop())}; mark each id with 0 or 1")
    trained = [label != NO_LOSS and all(marks) for label, *marks in zip(labels, *masks.values(), strict=True)]
    return [
        Labelled([ids[i] for i in indices], [trained[i] and i != indices[0] for i in indices]) for indices in examples
    ]


def _take(fields: dict[str, Any], name: str, ids: list[int]) -> list[Any] | None:
    values = from_json(fields.pop(name, None))
    is_numbers = isinstance(values, list) and all(isinstance(value, int | float) for value in values)
    if values is None or (is_numbers and len(values) == len(ids)):
        return values
    raise ValueError(f"{name!r} is {shown(values)}; give one number for each of the {len(ids):,} ids")


def _unpack(fields: dict[str, Any], ids: list[int], kept: list[int], attention: list[Any] | None) -> list[list[int]]:
    """Cut the indices `kept` wherever a new example begins."""
    starts = set()
    if positions := _take(fields, "position_ids", ids):
        starts |= {i for before, i in itertools.pairwise(kept) if positions[i] <= positions[before]}
    if attention:  # Some trainers number the examples there.
        starts |= {i for before, i in itertools.pairwise(kept) if attention[i] != attention[before]}
    if given := from_json(fields.pop("seq_lengths", None)):
        lengths = as_ids(given)
        if lengths is None or min(lengths) < 0 or sum(lengths) not in (len(ids), len(kept)):
            raise ValueError(f"'seq_lengths' is {shown(given)}; give lengths that add up to the {len(kept):,} ids")
        indices = kept if sum(lengths) == len(kept) else range(len(ids))
        starts |= {indices[end] for end in itertools.accumulate(lengths) if end < len(indices)}
    examples: list[list[int]] = [[]]
    for i in kept:
        if i in starts and examples[-1]:
            examples.append([])
        examples[-1].append(i)
    return examples
