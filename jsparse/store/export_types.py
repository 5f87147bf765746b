"""The types and the untrained values of an export, which are those of the model's base.

A run holds what does not train in bfloat16, and what trains in float32, whatever types its base had.
"""

import functools
from collections.abc import Collection
from pathlib import Path

import numpy as np

from jsparse.config.model import GPTConfig
from jsparse.io.delta import Base
from jsparse.io.tensors import FLOAT_TYPES, Tensors, bfloat16, float_type, rounded_stochastically
from jsparse.store.base import has_base, read_base
from jsparse.store.sources import kind_of
from jsparse.store.weights import Log, base_weights


def as_in_base(tensors: Tensors, base: Base, config: GPTConfig, log: Log, *, rounds_to: Collection[str]) -> Tensors:
    """`tensors` with the base's own value wherever they hold just that, rounded to bfloat16.

    Each takes the type that it has in the base. One that would lose bits by that keeps its own, unless the base's
    type is among `rounds_to`. The base is read only if it had bits that bfloat16 lacks, or if its types are not
    on record.
    """

    @functools.cache
    def originals() -> Tensors | None:
        try:
            before, run = base_weights(base, config), Path(base.name)
            if kind_of(base.name) == "run" and has_base(run):
                return as_in_base(before, read_base(run), config, log, rounds_to=FLOAT_TYPES)
            return before
        except (ValueError, OSError) as error:
            log(f"the weights that never trained are exported as the run held them, since {error}")
            return None

    def read(name: str) -> np.ndarray:
        tensor, wanted = tensors[name], base.types.get(name)
        was_rounded = tensor.dtype == bfloat16() and wanted != "bfloat16"
        if (wanted is None or was_rounded) and (before := originals()) is not None:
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

    return Tensors(tensors.shapes, read)


def in_type(tensors: Tensors, dtype: str) -> Tensors:
    """All of `tensors` in the type of that name."""
    return Tensors(tensors.shapes, lambda name: _converted(name, tensors[name], dtype))


def _converted(name: str, tensor: np.ndarray, dtype: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = tensor.astype(float_type(dtype), copy=False)
    if dtype == "float16" and (np.isinf(converted) & np.isfinite(tensor)).any():
        raise ValueError(f"{name} holds values that are too large for float16; give `dtype` float32 or bfloat16")
    return converted
