"""A stored model in another format, bit for bit. What can be refused is, before a weight is read."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from jsparse.data.tokenizers.base import eos_ids
from jsparse.io.delta import Base, read_delta, write_delta
from jsparse.io.hub_config import hub_settings
from jsparse.io.hub_export import check_replaceable, write_hub_folder
from jsparse.io.nfv1 import write_nfv1
from jsparse.io.weights import Header, is_export, write_weights
from jsparse.runs import carried_tokenizer
from jsparse.runs.anchoring import anchored_source
from jsparse.runs.sources import describe, generation_of
from jsparse.runs.stored_model import StoredModel

Format = Literal["safetensors", "hf", "delta", "nfv1"]

_BY_ENDING: dict[str, Format] = {"": "safetensors", ".safetensors": "safetensors", ".nfv1": "nfv1", ".delta": "delta"}
_FORMATS = "safetensors, hf, delta or nfv1"


class Export(NamedTuple):
    """What was written. A delta holds only `written` of the model's `weights`."""

    path: Path
    format: Format
    weights: int
    written: int


def export(stored: StoredModel, path: Path, format: Format | None, base: str | None) -> Export:
    """`base` is where the base of a delta is now, if it has moved."""
    if (format := format or _BY_ENDING.get(path.suffix.lower())) is None:
        raise ValueError(f"`path` {path}: no format ends in {path.suffix}; give `format` {_FORMATS}")
    _check(stored, path, format, base)
    tensors = stored.weights()
    written = weights = sum(map(math.prod, tensors.shapes.values()))
    if format == "nfv1":
        write_nfv1(path, tensors)
    elif format == "safetensors":
        write_weights(path, tensors, _header(stored))
    elif format == "hf":
        _write_folder(stored, path, tensors)
    else:
        written = _write_delta(stored, path, tensors, base)
    return Export(path, format, weights, written)


def _check(stored: StoredModel, path: Path, format: Format, base: str | None) -> None:
    if format not in get_args(Format):
        raise ValueError(f"`format` is {format!r}; give {_FORMATS}")
    if base is not None and format != "delta":
        raise ValueError("`base` has no effect without `format` delta; add that, or drop it")
    if path.exists() and _is_base(stored, path, base):  # First, since other refusals advise deleting it.
        raise ValueError(f"`path` {path} is the {stored.kind}'s own base, which its deltas need; give another name")
    if stored.record is None and str(path.resolve()) == stored.name:
        raise ValueError(f"`path` {path} is where this model's weights are read from; give another name")
    if format == "hf":
        hub_settings(stored.config)
        check_replaceable(path)
    elif path.is_dir():
        raise ValueError(f"`path` {path} is a folder; give a file's name, or add `format` hf")
    elif path.is_file() and path.stat().st_size and not is_export(path):
        raise ValueError(f"`path` {path} exists and is not an export; give another name")


def _is_base(stored: StoredModel, path: Path, moved_to: str | None) -> bool:
    from jsparse.runs.base import BASE_FILE

    known = stored.kind == "delta" or Path(stored.name, BASE_FILE).exists()
    names = [moved_to, stored.base, _base(stored)[0].name if known else None]
    return str(path.resolve()) in [anchored_source(name) for name in names if name]


def _base(stored: StoredModel) -> tuple[Base, int]:
    """The weights that the model began from, and the rows of a chunk in its delta."""
    from jsparse.runs.base import read_base

    if stored.record:
        return read_base(Path(stored.name)), stored.record.config.sparsity.chunk_size
    if stored.kind == "delta" and (delta := read_delta(Path(stored.name))):
        return delta.base, delta.chunk_size
    raise ValueError(f"{stored.name} is not a run or a delta, so its base is not known; give another `format`")


def _header(stored: StoredModel, base_tokenizer: str | None = None) -> Header:
    tokenizer = stored.tokenizer
    saved = carried_tokenizer.pack(tokenizer, base_tokenizer)
    return Header(stored.config, tokenizer.name, tokenizer.fingerprint, saved)


def _write_folder(stored: StoredModel, path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    write = functools.partial(write_hub_folder, path, tensors, stored.config)
    if not stored.has_tokenizer:
        generation = generation_of(stored.name)
        return write({}, begin_id=None, stop_ids=eos_ids(generation), generation=generation)
    tokenizer = stored.tokenizer
    begin = tokenizer.special_tokens.get(tokenizer.named_tokens.get("bos_token", ""), tokenizer.end_of_text)
    write(tokenizer.hub_files(), begin_id=begin, stop_ids=tokenizer.stop_ids, generation=tokenizer.generation)


def _write_delta(stored: StoredModel, path: Path, tensors: Mapping[str, np.ndarray], moved_to: str | None) -> int:
    from jsparse.runs.weights import base_weights

    base, chunk_size = _base(stored)
    base = base._replace(name=anchored_source(moved_to or stored.base or base.name))
    before, described = base_weights(base, stored.config, stored.log), describe(base.name)
    header = _header(stored, None if described is None else described.tokenizer)
    return write_delta(path, tensors, before, base, header, chunk_size)
