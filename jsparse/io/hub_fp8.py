"""Checkpoints in block-scaled FP8, read as the unquantised model that they stand for.

A quantised matrix is stored in e4m3, beside a tensor with one factor for each block, or one for the whole matrix.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jsparse.io.tensors import FLOAT_TYPES, Safetensors, Tensors, float_type

QUANTISATION = "quantization_config"

_ADVICE = "take the unquantised model that it was made from"
_FOR_ACTIVATIONS = ".activation_scale", ".input_scale", ".k_scale", ".v_scale"


class Scheme(NamedTuple):
    block: tuple[int, int]
    suffix: str
    """A matrix's factors have its name with this ending."""
    dtype: str
    """The model's own type, to which Transformers widens too."""


def scheme_of(settings: Mapping[str, Any]) -> Scheme | None:
    """Return how the model of a `config.json` is quantised, if it is in FP8. All else but MXFP4 is refused."""
    given = settings.get(QUANTISATION)
    if given is None or is_mxfp4(settings):
        return None
    method = given.get("quant_method") if isinstance(given, dict) else None
    block, suffix = None, ""
    if method == "fp8":
        block, suffix = given.get("weight_block_size") or [128, 128], "_scale_inv"
    elif method == "compressed-tensors":
        block, suffix = _compressed_block(given), "_scale"
    match block:
        case [int(rows), int(columns)] if 0 < min(block) <= max(block) < 2**31:
            dtype = settings.get("dtype") or settings.get("torch_dtype")
            return Scheme((rows, columns), suffix, dtype if dtype in FLOAT_TYPES else "bfloat16")
    if block is not None:
        raise ValueError(f"it is quantised in blocks of {block!r:.40}, which must be two whole numbers; {_ADVICE}")
    how = f" with {method!r:.40}" if method else ""
    raise ValueError(f"it is quantised{how}, and jsparse widens only block-scaled FP8 and MXFP4; {_ADVICE}")


def is_mxfp4(settings: Mapping[str, Any]) -> bool:
    given = settings.get(QUANTISATION)
    return isinstance(given, dict) and given.get("quant_method") == "mxfp4"


def _compressed_block(settings: Mapping[str, Any]) -> Any:
    """Return the block of LLM Compressor's settings, if they are plain FP8 blocks with no rotation or sparse format."""
    groups = settings.get("config_groups")
    if not isinstance(groups, dict) or settings.get("transform_config") or settings.get("sparsity_config"):
        return None
    match list(groups.values()):
        case [{"weights": {"type": "float", "num_bits": 8, "strategy": "block", "symmetric": True} as weights}]:
            return weights.get("block_structure")
    return None


class Widened(Tensors):
    """One `file` of a checkpoint, with its matrices widened and without its factors, which may be in any of `files`."""

    def __init__(self, file: Safetensors, files: Sequence[Safetensors], scheme: Scheme) -> None:
        self._file, self._scheme = file, scheme
        holders = {name: one for one in files for name in one}
        factors = {name + scheme.suffix for name, one in holders.items() if one.is_fp8(name)}
        self._factors_in = {name: holders.get(name + scheme.suffix) for name in file if file.is_fp8(name)}
        kept = [name for name in file if name not in factors and not name.endswith(_FOR_ACTIVATIONS)]
        super().__init__({name: file.shapes[name] for name in kept}, self._tensor, self._tensor_rows)

    def check_floats(self, name: str) -> None:
        """Refuse a tensor that is not of a float type and cannot be widened to one."""
        if name in self._factors_in:
            self._factors(name)
        else:
            self._file.check_floats(name)

    def _factors(self, name: str) -> np.ndarray:
        """Return the float32 factors of a matrix, as `[blocks of rows, blocks of columns]`."""
        file, theirs, shape = self._factors_in[name], name + self._scheme.suffix, self.shapes[name]
        if file is None or len(shape) != 2:
            raise ValueError(f"{name} is quantised, and is not a matrix with a {theirs}; {_ADVICE}")
        file.check_floats(theirs)
        factors = file[theirs].astype(np.float32)
        grid = tuple(-(-size // block) for size, block in zip(shape, self._scheme.block, strict=True))
        if factors.size == 1:
            return np.full(grid, factors.item(), np.float32)
        if factors.shape != grid:
            raise ValueError(f"the shape of {theirs} does not fit the blocks in {QUANTISATION}; {_ADVICE}")
        return factors

    def _tensor(self, name: str) -> np.ndarray:
        return self._tensor_rows(name, slice(None)) if name in self._factors_in else self._file[name]

    def _tensor_rows(self, name: str, rows: slice) -> np.ndarray:
        if name not in self._factors_in:
            return self._file.rows(name, rows)
        factors, (height, width) = self._factors(name), self._scheme.block
        narrow = self._file.rows(name, rows)
        values = np.arange(256, dtype=np.uint8).view(narrow.dtype).astype(np.float32)  # A lookup is the faster cast.
        row_blocks, column_blocks = np.arange(self.shapes[name][0])[rows] // height, np.arange(narrow.shape[1]) // width
        wide = np.empty(narrow.shape, float_type(self._scheme.dtype))
        for block in np.unique(row_blocks):
            strip = slice(*np.searchsorted(row_blocks, [block, block + 1]))
            wide[strip] = values.take(narrow[strip].view(np.uint8)) * factors[block, column_blocks]
        return wide
