"""A model as its difference from a base, in one safetensors file.

A matrix that changed is `rows/NAME`, the new rows of the chunks that changed, and `chunks/NAME`, their ascending
numbers. A vector that changed is one chunk. Rows are stored and not differences, so no sum has to round the same way.
The header's `types` lists, for each tensor, the types through which the base's is rounded. LoRA's adapters are
`lora_a/NAME/ROW` and `lora_b/NAME/ROW`, and `lora_scale` times their product is added from that row of the matrix on.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jsparse import migrations
from jsparse.io.adapters import Adapted, Pair
from jsparse.io.tensors import FLOAT_TYPES, Safetensors, Tensors, float_type, read_ahead, spooled, write_safetensors
from jsparse.io.weights import Header

_KEY = "jsparse_delta"
_ROUNDINGS = (*([name] for name in FLOAT_TYPES), ["bfloat16", "float32"])


class Base(NamedTuple):
    """The weights that a model was tuned from."""

    name: str
    """A hub name or a path."""
    fingerprint: str
    step: int | None = None
    """The checkpoint, if the base is a run."""
    types: Mapping[str, str] = {}
    """The type of each tensor, where it is on record. A delta needs none, as it always has its base."""

    def checked(self) -> "Base":
        """Return this base, if a file gave it values of the right types."""
        named = isinstance(self.name, str) and re.fullmatch("[0-9a-f]*", self.fingerprint)
        if not named or not isinstance(self.step, int | None):
            raise ValueError("its base is misspelt")
        return self


def fingerprint(tensors: Mapping[str, np.ndarray]) -> str:
    """Hash the names, shapes, types and values of `tensors`, however they are spread over files."""
    digest = hashlib.sha256()
    for name, tensor in read_ahead(tensors):
        digest.update(json.dumps([name, tensor.shape, tensor.dtype.name]).encode())
        digest.update(_bytes(tensor).data)
    return digest.hexdigest()


def write_delta(
    path: Path,
    tensors: Mapping[str, np.ndarray],
    before: Mapping[str, np.ndarray],
    base: Base,
    header: Header,
    chunk_size: int,
    pairs: Mapping[str, Sequence[Pair]] = {},
    scale: float = 1,
) -> int:
    """Write what `tensors` changed in `before`, the tensors of `base`, and LoRA's `pairs`. Count those weights."""
    types = {}

    def changes(name: str) -> Iterator[tuple[str, np.ndarray]]:
        tensor, old = tensors[name], before[name]
        chunk_of_row = _chunk_of_row(tensor.shape, chunk_size)
        options = []
        for rounding in _ROUNDINGS:
            if rounding[-1] == tensor.dtype.name:
                changed_rows = (_bytes(tensor) != _bytes(_rounded(old, rounding))).any(axis=1)
                options.append((np.unique(chunk_of_row[changed_rows]), rounding))
        # A run in float32 that began from one in bfloat16 still holds the base as that one rounded it.
        chunks, types[name] = min(options, key=lambda option: len(option[0]))
        if len(chunks):
            yield f"chunks/{name}", chunks
            yield f"rows/{name}", tensor[np.isin(chunk_of_row, chunks)]

    stored = spooled((change for name in sorted(tensors) for change in changes(name)), path)
    for name in pairs:
        for start, a, b in pairs[name]:
            stored |= {f"lora_a/{name}/{start}": a, f"lora_b/{name}/{start}": b}
    named = {"name": base.name, "fingerprint": base.fingerprint, "step": base.step}
    values = {"version": migrations.DELTA.version, "base": named, "chunk_size": chunk_size, "types": types}
    values |= {"checksum": fingerprint(stored), "header": header.as_json()}
    values |= {"lora_scale": scale} if pairs else {}
    write_safetensors(path, stored, {_KEY: json.dumps(values)})
    return sum(tensor.size for name, tensor in stored.items() if not name.startswith("chunks/"))


class Delta(NamedTuple):
    file: Safetensors
    header: Header
    base: Base
    chunk_size: int
    types: dict[str, list[str]]
    checksum: str
    lora_scale: float = 1.0

    @property
    def lora_rank(self) -> int | None:
        ranks = [shape[0] for name, shape in self.file.shapes.items() if name.startswith("lora_a/") and shape]
        return max(ranks, default=None)

    def applied(self, before: Tensors) -> Adapted:
        """Return the tuned model. The caller has checked that `before` has the fingerprint of `base`."""
        if fingerprint(self.file) != self.checksum or self.types.keys() != before.keys():
            raise self._damaged("its tensors are not those that were written")

        def read(name: str) -> np.ndarray:
            tensor = _rounded(before[name], self.types[name])
            if f"rows/{name}" in self.file:
                changed = np.isin(_chunk_of_row(tensor.shape, self.chunk_size), self.file[f"chunks/{name}"])
                rows = self.file[f"rows/{name}"]
                if rows.shape != (changed.sum(), *tensor.shape[1:]):
                    raise self._damaged(f"the rows of {name} are not those of its chunks")
                tensor[changed] = rows
            return tensor

        unchanged = frozenset(name for name in before if f"rows/{name}" not in self.file)
        return Adapted(Tensors(before.shapes, read), self._pairs(before), self.lora_scale, unchanged)

    def _pairs(self, before: Tensors) -> dict[str, list[Pair]]:
        pairs: dict[str, list[Pair]] = {}
        with self.file.reporting_damage():
            for name, start in (key.split("/")[1:] for key in self.file if key.startswith("lora_a/")):
                pair = Pair(int(start), *(self.file[f"{kind}/{name}/{start}"] for kind in ("lora_a", "lora_b")))
                rows, columns = before.shapes[name]
                if pair.a.shape != (*pair.b.shape[1:], columns) or not 0 <= pair.start < pair.rows.stop <= rows:
                    raise ValueError(f"the adapters of {name} do not fit it")
                pairs.setdefault(name, []).append(pair)
        return pairs

    def _damaged(self, cause: str) -> ValueError:
        return ValueError(f"{self.file.path} is damaged ({cause}); copy or export it again")


def read_delta(file: Tensors) -> Delta | None:
    """Return the delta in a file that `open_export` gave, or `None` if that is another kind of export."""
    if not isinstance(file, Safetensors) or _KEY not in file.metadata:
        return None
    values = file.header(_KEY, migrations.DELTA) or {}
    with file.reporting_damage():
        base = Base(**values.pop("base"), types={}).checked()
        delta = Delta(file, Header.from_json(values.pop("header")), base, **values)
        if delta.chunk_size < 1:
            raise ValueError("its chunk size is misspelt")
        if not math.isfinite(delta.lora_scale):
            raise ValueError("its scale is misspelt")
        if odd := [types for types in delta.types.values() if types not in _ROUNDINGS]:
            raise ValueError(f"unknown types {odd[0]}")
    return delta


def _chunk_of_row(shape: tuple[int, ...], chunk_size: int) -> np.ndarray:
    return np.arange(shape[0], dtype=np.int32) // (chunk_size if len(shape) > 1 else shape[0])


def _rounded(tensor: np.ndarray, types: list[str]) -> np.ndarray:
    for name in types:
        tensor = tensor.astype(float_type(name))
    return tensor


def _bytes(tensor: np.ndarray) -> np.ndarray:
    """Return the tensor as `[rows, bytes]`. Comparing bytes tells the two zeros apart."""
    return np.ascontiguousarray(tensor).view(np.uint8).reshape(len(tensor), -1)
