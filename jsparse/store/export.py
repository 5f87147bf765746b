"""A stored model in another format. What can be refused is, before a weight is read."""

import contextlib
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
from jsparse.io.hub_files import with_commit
from jsparse.io.nfv1 import write_nfv1
from jsparse.io.tensors import FLOAT_TYPES, Tensors
from jsparse.io.weights import Header, is_export, write_weights
from jsparse.store import base_places, carried_tokenizer
from jsparse.store.absolute_paths import anchored_source
from jsparse.store.sources import base_of, describe, generation_of
from jsparse.store.stored_model import StoredModel

ExportType = Literal["bfloat16", "float16", "float32"]
Format = Literal["safetensors", "hf", "delta", "nfv1"]

_BY_ENDING: dict[str, Format] = {"": "safetensors", ".safetensors": "safetensors", ".nfv1": "nfv1", ".delta": "delta"}
_FORMATS = "safetensors, hf, delta or nfv1"


class Export(NamedTuple):
    """What was written. A delta holds only `written` of the model's `weights`."""

    path: Path
    format: Format
    weights: int
    written: int


def export(
    stored: StoredModel, path: Path, format: Format | None, moved_to: str | None, dtype: str | None = None
) -> Export:
    """`moved_to` is where the model's base is now, if it has moved. `dtype` is the type of all tensors."""
    if (format := format or _BY_ENDING.get(path.suffix.lower())) is None:
        raise ValueError(f"`path` {path}: no format ends in {path.suffix}; give `format` {_FORMATS}")
    _check_arguments(format, dtype)

    from jsparse.store.export_guard import check_not_needed

    base = _base(stored, moved_to) if format == "delta" else _base_if_known(stored, moved_to)
    _check_path(stored, path, format, base)
    tensors = stored.weights(final=True)
    if format != "delta":
        tensors = _typed(stored, tensors, base, format, dtype)
    if path.exists():
        check_not_needed(path, base, tensors)
    written = weights = sum(map(math.prod, tensors.shapes.values()))
    if format == "nfv1":
        write_nfv1(path, tensors)
    elif format == "safetensors":
        write_weights(path, tensors, _header(stored))
    elif format == "hf":
        _write_folder(stored, path, tensors, base)
    else:
        written = _write_delta(stored, path, tensors, _base(stored, moved_to))
    return Export(path, format, weights, written)


def _check_arguments(format: Format, dtype: str | None) -> None:
    if format not in get_args(Format):
        raise ValueError(f"`format` is {format!r}; give {_FORMATS}")
    if dtype not in (None, *get_args(ExportType)):
        raise ValueError(f"`dtype` is {dtype!r}; give one of {', '.join(get_args(ExportType))}")
    if dtype is not None and (format == "delta" or (format == "nfv1" and dtype != "float32")):
        raise ValueError(f"`format` {format} fixes the type of its tensors; drop `dtype`, or give hf or safetensors")


def _check_path(stored: StoredModel, path: Path, format: Format, base: Base | None) -> None:
    if base is not None and str(path.resolve()) == base.name and path.exists():  # Other refusals advise deleting it.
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


def _base(stored: StoredModel, moved_to: str | None) -> Base:
    """The weights that the model began from, under the name that they have now."""
    from jsparse.store.base import read_base

    if stored.record:
        base = read_base(Path(stored.name))
        return base._replace(name=anchored_source(moved_to or base.name))
    if stored.kind == "delta" and (delta := read_delta(Path(stored.name))):
        return delta.base._replace(name=anchored_source(base_of(delta, moved_to or stored.base)))
    raise ValueError(f"{stored.name} is not a run or a delta, so its base is not known; give another `format`")


def _base_if_known(stored: StoredModel, moved_to: str | None) -> Base | None:
    """A run holds all its weights, so a damaged record of its base stops only a delta."""
    from jsparse.store.base import has_base

    if stored.kind == "delta":
        return _base(stored, moved_to)
    if stored.record is None or not has_base(Path(stored.name)):
        if moved_to is not None:
            raise ValueError(f"`base` has no effect, as {stored.name} has none; drop it")
        return None
    try:
        return _base(stored, moved_to)
    except ValueError as error:
        stored.log(f"the weights are exported in the types that the run held them in, since {error}")
        return None


def _typed(stored: StoredModel, tensors: Tensors, base: Base | None, format: Format, dtype: str | None) -> Tensors:
    """A Hugging Face folder is for serving, and has the base's types. jsparse's own files lose no bit unasked."""
    from jsparse.store.export_types import as_in_base, in_type

    if base is not None:
        rounds_to = (dtype,) if dtype else FLOAT_TYPES if format == "hf" else ()
        tensors = as_in_base(tensors, base, stored.config, stored.log, rounds_to=rounds_to)
    return tensors if dtype is None else in_type(tensors, dtype)


def _header(stored: StoredModel, base_tokenizer: str | None = None) -> Header:
    tokenizer = stored.tokenizer
    saved = carried_tokenizer.pack(tokenizer, base_tokenizer)
    return Header(stored.config, tokenizer.name, tokenizer.fingerprint, saved)


def _write_folder(stored: StoredModel, path: Path, tensors: Mapping[str, np.ndarray], base: Base | None) -> None:
    write = functools.partial(write_hub_folder, path, tensors, stored.config)
    if not stored.has_tokenizer:
        generation = generation_of(stored.name)
        return write({}, begin_id=None, stop_ids=eos_ids(generation), generation=generation)
    tokenizer = stored.tokenizer
    if tokenizer.sentencepiece is None and base is not None:
        with contextlib.suppress(ValueError, OSError):  # Most models have none, and the base may be gone.
            if (described := describe(base.name)) and described.tokenizer:
                tokenizer = carried_tokenizer.with_sentencepiece(tokenizer, described.tokenizer)
    files = tokenizer.hub_files(hub_settings(stored.config)["model_type"])
    begin = tokenizer.special_tokens.get(tokenizer.named_tokens.get("bos_token", ""), tokenizer.end_of_text)
    write(files, begin_id=begin, stop_ids=tokenizer.stop_ids, generation=tokenizer.generation)


def _write_delta(stored: StoredModel, path: Path, tensors: Mapping[str, np.ndarray], base: Base) -> int:
    from jsparse.store.weights import base_weights

    if stored.record:
        chunk_size = stored.record.config.sparsity.chunk_size
    elif delta := read_delta(Path(stored.name)):
        chunk_size = delta.chunk_size
    before, described = base_weights(base, stored.config), describe(base.name)
    header = _header(stored, None if described is None else described.tokenizer)
    base = base._replace(name=with_commit(base.name))
    written = write_delta(path, tensors, before, base_places.shareable(base), header, chunk_size)
    base_places.remember(base)
    return written
