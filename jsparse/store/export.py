"""Writing a stored model in another format. Whatever can be refused is refused before a file is written."""

import contextlib
import functools
import json
import math
import re
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from jsparse.config.methods import Chunks
from jsparse.config.model import GPTConfig
from jsparse.data.tokenizers.base import eos_ids
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.io.delta import Base, fingerprint, write_delta
from jsparse.io.hub_card import CARD
from jsparse.io.hub_config import hub_settings
from jsparse.io.hub_export import check_replaceable, generation_config, write_hub_folder
from jsparse.io.hub_model import GENERATION, with_commit
from jsparse.io.modelfile import MODELFILE, modelfile
from jsparse.io.nfv1 import write_nfv1
from jsparse.io.tensors import FLOAT_TYPES, Tensors, bfloat16, float_type, rounded_stochastically
from jsparse.io.weights import Header, is_export, write_weights
from jsparse.printable import Log
from jsparse.store import bases, carried_tokenizer
from jsparse.store.folder import absolute_source
from jsparse.store.model_card import model_card
from jsparse.store.model_source import ModelSource
from jsparse.store.sources import DeltaSource, is_adapter, open_base, open_source
from jsparse.store.towers import towers_of

ExportType = Literal["bfloat16", "float16", "float32"]
Format = Literal["safetensors", "hf", "peft", "delta", "nfv1"]

FORMAT_BY_ENDING: dict[str, Format] = {".safetensors": "safetensors", ".nfv1": "nfv1", ".delta": "delta"}
_FORMATS = "safetensors, hf, peft, delta or nfv1"


class Export(NamedTuple):
    """What was written. A delta or an adapter holds only `written` of the model's `weights`."""

    path: Path
    format: Format
    weights: int
    written: int


def export(
    source: ModelSource,
    path: Path,
    format: Format | None,
    log: Log,
    *,
    tokenizer: Tokenizer | None = None,
    base: str | None = None,
    dtype: str | None = None,
) -> Export:
    """Write `source` to `path`, by default with its own tokenizer.

    `base` is where the model's base is now, if it has moved. `dtype` is the type of all tensors.
    """
    format = format or _format_of(path)
    _check_arguments(format, dtype)
    if format == "peft" and not source.lora_rank:
        raise ValueError(f"{source} has no LoRA adapters; give another `format`, or tune with `lora` for an adapter")
    source = source if base is None else source.with_base(absolute_source(base))
    config, origin = source.described_model(), _base_of(source, base, format, log)
    _check_path(source, path, format, origin)
    # An export takes its licence and its base's name from there, even if it reads no weight of it.
    if origin is not None and (base is not None or (format == "peft" and Path(origin.name).is_absolute())):
        open_base(origin, config)
    # A Hugging Face folder and bare weights can do without a tokenizer.
    if tokenizer is None and (source.own_tokenizer or format in ("safetensors", "delta")):
        tokenizer = source.load_tokenizer()

    if format == "peft":
        assert origin is not None
        return _export_adapter(source, path, tokenizer, origin, dtype, log)
    tensors = source.weights_to_export(log)
    if origin is not None and format != "delta":
        # A Hugging Face folder is for serving, and has the base's types. jsparse's own files lose no bit unasked.
        rounds_to = FLOAT_TYPES if format == "hf" else ()
        tensors = as_in_base(tensors, origin, config, log, rounds_to=(dtype,) if dtype else rounds_to)
    if dtype is not None:
        tensors = tensors.mapped(functools.partial(_converted, dtype=dtype))
    check_no_delta_needs(path, origin, tensors)

    written = weights = sum(map(math.prod, tensors.shapes.values()))
    if format == "nfv1":
        write_nfv1(path, tensors)
    elif format == "hf":
        _write_folder(source, path, tensors, tokenizer, origin, log)
    elif format == "safetensors":
        assert tokenizer is not None
        write_weights(path, tensors, _header(config, tokenizer, None))
    else:
        assert tokenizer is not None and origin is not None
        written = _write_delta(source, path, tokenizer, origin, log)
    return Export(path, format, weights, written)


def _format_of(path: Path) -> Format:
    """A name without a file's ending, such as `my_model` or `Qwen2.5-0.5B`, means a Hugging Face folder."""
    ending = path.suffix.lower()
    if ending in FORMAT_BY_ENDING:
        return FORMAT_BY_ENDING[ending]
    if re.fullmatch(r"\.[a-z][a-z0-9]*", ending) and not path.is_dir():
        raise ValueError(f"`path` {path}: no format ends in {path.suffix}; give `format` {_FORMATS}")
    return "hf"


def _check_arguments(format: Format, dtype: str | None) -> None:
    if format not in get_args(Format):
        raise ValueError(f"`format` is {format!r}; give {_FORMATS}")
    if dtype not in (None, *get_args(ExportType)):
        raise ValueError(f"`dtype` is {dtype!r}; give one of {', '.join(get_args(ExportType))}")
    if dtype is not None and (format == "delta" or (format == "nfv1" and dtype != "float32")):
        raise ValueError(f"`format` {format} fixes the type of its tensors; drop `dtype`, or give hf or safetensors")


def _base_of(source: ModelSource, moved_to: str | None, format: Format, log: Log) -> Base | None:
    """Return the weights that the model began from, under the name that they have now."""
    try:
        base = source.tuned_from()
    except ValueError as error:
        if format in ("delta", "peft") or source.kind != "run":
            raise
        # A run that needs its base to have weights at all says so when they are read.
        log(f"the weights are exported in the types that the run held them in, since {error}")
        return None
    if base is not None:
        return base._replace(name=absolute_source(moved_to or base.name))
    if format in ("delta", "peft"):
        raise ValueError(f"{source} is not a tuned run or a delta, so its base is not known; give another `format`")
    if moved_to is not None:
        raise ValueError(f"`base` has no effect, as {source} has none; drop it")
    return None


def _check_path(source: ModelSource, path: Path, format: Format, base: Base | None) -> None:
    if base is not None and str(path.resolve()) == base.name and path.exists():  # Other refusals advise deleting it.
        raise ValueError(f"`path` {path} is the {source.kind}'s own base, which its deltas need; give another name")
    if source.kind != "run" and path.resolve() == source.path:
        raise ValueError(f"`path` {path} is where this model's weights are read from; give another name")
    if format in ("hf", "peft"):
        hub_settings(source.described_model())
        check_replaceable(path)
    elif path.is_dir():
        raise ValueError(f"`path` {path} is a folder; give a file's name, or `format` hf")
    elif path.is_file() and path.stat().st_size and not is_export(path):
        raise ValueError(f"`path` {path} exists and is not an export; give another name")


def check_no_delta_needs(path: Path, base: Base | None, tensors: Tensors | None) -> None:
    """Refuse to replace the export at `path` with other `tensors`, if it is the only known copy of a base.

    The known bases are `base`, those that it descends from, and those of the deltas written on this machine. Each is
    recognised by its content, so it may have moved. `tensors` is `None` if they are yet to be trained.
    """
    known = [*bases.lineage(base), *bases.remembered()]
    if not (known and path.exists()) or is_adapter(absolute_source(path)):
        return
    try:
        present = fingerprint(open_source(path.absolute()).own_weights())
    except ValueError:  # What cannot be read serves no delta.
        return
    needed = [candidate for candidate in known if candidate.fingerprint == present]
    if not needed or any(_lies_elsewhere(one, path) for one in needed):
        return
    if tensors is None or fingerprint(tensors) != present:
        raise ValueError(f"`path` {path} holds a base that deltas need, as a run was tuned from it; give another name")


def _lies_elsewhere(base: Base, path: Path) -> bool:
    place = Path(base.name)
    if not place.is_absolute():  # The hub has it.
        return True
    try:
        return place.resolve() != path.resolve() and bool(open_base(base))
    except (ValueError, OSError):
        return False


def as_in_base(tensors: Tensors, base: Base, config: GPTConfig, log: Log, *, rounds_to: Collection[str]) -> Tensors:
    """Return `tensors` in the types of their base, and with the base's own bits wherever a weight never trained.

    A run holds frozen weights in bfloat16 and trained ones in float32, whatever types its base had. A tensor that would
    lose bits in the base's type keeps its own, unless that type is among `rounds_to`. The base is read only if it had
    bits that bfloat16 lacks, or if its types are not on record.
    """

    opening = threading.Lock()  # Threads read the tensors, and one of them checks the base for all.

    @functools.cache
    def originals() -> Tensors | None:
        try:
            source = open_base(base, config)
            before, earlier = source.unpadded_weights(config), source.tuned_from()
            return before if earlier is None else as_in_base(before, earlier, config, log, rounds_to=FLOAT_TYPES)
        except (ValueError, OSError) as error:
            log(f"the weights that never trained are exported as the run held them, since {error}")
            return None

    def restored(name: str, tensor: np.ndarray) -> np.ndarray:
        wanted = base.types.get(name)
        was_rounded = tensor.dtype == bfloat16() and wanted != "bfloat16"
        with opening:
            before = originals() if wanted is None or was_rounded else None
        if before is not None:
            original = before[name]
            wanted = original.dtype.name
            if was_rounded and wanted != "bfloat16":
                wide = np.promote_types(original.dtype, np.float32)
                tensor = np.where(original.astype(tensor.dtype) == tensor, original.astype(wide), tensor.astype(wide))
        if wanted is None:
            return tensor
        if wanted in rounds_to:
            is_update = tensor.dtype == np.float32 and wanted == "bfloat16"
            return rounded_stochastically(name, tensor) if is_update else _converted(name, tensor, wanted)
        with np.errstate(over="ignore"):
            narrow = tensor.astype(float_type(wanted), copy=False)
        return narrow if np.array_equal(narrow.astype(tensor.dtype, copy=False), tensor) else tensor

    return tensors.mapped(restored)


def _converted(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = tensor.astype(float_type(dtype), copy=False)
    if dtype == "float16" and (np.isinf(converted) & np.isfinite(tensor)).any():
        raise ValueError(f"{name} holds values that are too large for float16; give `dtype` float32 or bfloat16")
    return converted


def _header(config: GPTConfig, tokenizer: Tokenizer, base_tokenizer: str | None) -> Header:
    saved = carried_tokenizer.pack(tokenizer, base_tokenizer)
    return Header(config, saved["name"], tokenizer.fingerprint, saved)


def _write_folder(
    source: ModelSource, path: Path, tensors: Tensors, tokenizer: Tokenizer | None, base: Base | None, log: Log
) -> None:
    config, card = source.described_model(), {CARD: model_card(source, base, log)}
    write = functools.partial(write_hub_folder, path, tensors, config, towers=towers_of(source, base, log))
    if tokenizer is None:
        write(card, begin_id=None, stop_ids=eos_ids(source.generation), generation=source.generation)
        return
    if tokenizer.sentencepiece is None and base is not None:
        with contextlib.suppress(ValueError, OSError):  # Most models have none, and the base may be gone.
            tokenizer = carried_tokenizer.with_sentencepiece(tokenizer, open_source(base.name).tokenizer_name())
    files = card | {MODELFILE: modelfile(tokenizer)} | tokenizer.hub_files(hub_settings(config)["model_type"])
    write(files, begin_id=_begin_id(tokenizer), stop_ids=tokenizer.stop_ids, generation=tokenizer.generation)


def _begin_id(tokenizer: Tokenizer) -> int | None:
    return tokenizer.special_tokens.get(tokenizer.named_tokens.get("bos_token", ""), tokenizer.end_of_text)


def _export_adapter(
    source: ModelSource, path: Path, tokenizer: Tokenizer | None, base: Base, dtype: str | None, log: Log
) -> Export:
    from jsparse.io.parameters import count_weights
    from jsparse.store.adapter_export import export_adapter

    check_no_delta_needs(path, base, None)
    config, files = source.described_model(), {CARD: model_card(source, base, log, is_adapter=True)}
    if tokenizer is not None:
        generation = generation_config(tokenizer.generation, _begin_id(tokenizer), tokenizer.stop_ids)
        files |= tokenizer.hub_files(hub_settings(config)["model_type"])
        files[GENERATION] = json.dumps(generation, indent=2, sort_keys=True).encode()
    convert = functools.partial(_converted, dtype=dtype) if dtype else lambda name, tensor: tensor
    return Export(path, "peft", count_weights(config), export_adapter(source, path, base, files, convert, log))


def _write_delta(source: ModelSource, path: Path, tokenizer: Tokenizer, base: Base, log: Log) -> int:
    method = source.record and source.record.config.method
    chunk_size = method.chunk_size if isinstance(method, Chunks) else Chunks.chunk_size
    chunk_size = source.delta.chunk_size if isinstance(source, DeltaSource) else chunk_size
    config = source.described_model()
    origin = open_base(base, config)
    header = _header(config, tokenizer, origin.own_tokenizer)
    base = base._replace(name=with_commit(base.name))
    before = origin.unpadded_weights(config)
    tensors, pairs, scale, _ = source.adapted_to_export(log)
    written = write_delta(path, tensors, before, bases.shareable(base), header, chunk_size, pairs, scale)
    bases.remember(base)
    return written
