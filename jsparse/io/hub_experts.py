"""Other forms in which checkpoints hold their experts, read as the form that the family's file names."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jsparse.io.tensors import Safetensors, Tensors, bfloat16, stacked

_FUSED = re.compile(r"(.+\.mlp\.experts)\.(gate_up|down)_proj")
_BLOCKS, _SCALES = "_blocks", "_scales"
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


class Unfused(Tensors):
    """A `file` in which a tensor `[experts, out, in]` appears as a matrix for each expert, with gate and values apart.

    Transformers loads Qwen's experts from either form. Only the tensors for which `is_ours` holds are taken apart.
    """

    def __init__(self, file: Any, is_ours: Callable[[str], Any]) -> None:
        self._file, shapes = file, dict(file.shapes)
        self._places: dict[str, tuple[str, int, slice]] = {}
        for name, shape in file.shapes.items():
            fused = _FUSED.fullmatch(name)
            if fused and len(shape) == 3 and 0 < shape[0] <= 2**16 and is_ours(name):
                parts = fused[2].split("_")
                height = shapes.pop(name)[1] // len(parts)
                for expert, index in np.ndindex(shape[0], len(parts)):
                    matrix = f"{fused[1]}.{expert}.{parts[index]}_proj.weight"
                    self._places[matrix] = name, expert, slice(index * height, (index + 1) * height)
                    shapes[matrix] = height if height * len(parts) == shape[1] else 0, shape[2]
        super().__init__(shapes, self._tensor, self._tensor_rows)

    def check_floats(self, name: str) -> None:
        self._file.check_floats(self._places[name][0] if name in self._places else name)

    def _tensor(self, name: str) -> np.ndarray:
        if name not in self._places:
            return self._file[name]
        fused, expert, rows = self._places[name]
        return self._file.rows(fused, slice(expert, expert + 1))[0, rows]

    def _tensor_rows(self, name: str, rows: slice) -> np.ndarray:
        return self._tensor(name)[rows] if name in self._places else self._file.rows(name, rows)


class FromMXFP4(Tensors):
    """A `file` of gpt-oss with its experts widened to bfloat16, which is exact. Scales may be in any of `files`.

    `NAME_blocks` is bytes `[experts, out, in / 32, 16]` with two values each, and `NAME_scales` has a power of two for
    every 32 values. They appear as `NAME` `[experts, in, out]`.
    """

    def __init__(self, file: Safetensors, files: Sequence[Safetensors]) -> None:
        self._file, self._scales_in = file, dict[str, Safetensors]()
        shapes = {name: shape for name, shape in file.shapes.items() if not name.endswith((_BLOCKS, _SCALES))}
        for name in (name.removesuffix(_BLOCKS) for name in file if name.endswith(_BLOCKS)):
            holder = next((one for one in files if name + _SCALES in one), None)
            if holder is None or not _is_mxfp4(name, file, holder):
                raise ValueError(f"{name}{_BLOCKS} is not MXFP4 with a {name}{_SCALES} that fits; fetch them again")
            experts, outputs, groups, _ = file.shapes[name + _BLOCKS]
            self._scales_in[name], shapes[name] = holder, (experts, 32 * groups, outputs)
        super().__init__(shapes, self._tensor, self._tensor_rows)

    def check_floats(self, name: str) -> None:
        if name not in self._scales_in:
            self._file.check_floats(name)

    def _tensor(self, name: str) -> np.ndarray:
        return self._tensor_rows(name, slice(None)) if name in self._scales_in else self._file[name]

    def _tensor_rows(self, name: str, rows: slice) -> np.ndarray:
        if name not in self._scales_in:
            return self._file.rows(name, rows)
        blocks = self._file.byte_rows(name + _BLOCKS, rows)
        scales = self._scales_in[name].byte_rows(name + _SCALES, rows).astype(np.uint16)
        table = _widened_pairs()
        pairs = stacked(len(blocks), lambda expert: table[blocks[expert] + 256 * scales[expert, ..., None]])
        return pairs.view(bfloat16()).reshape(*blocks.shape[:2], -1).swapaxes(1, 2)


@functools.cache
def _widened_pairs() -> np.ndarray:
    """Return the bits of a byte's two values in bfloat16, at `256 * scale + byte`."""
    signed, codes = np.concatenate([_E2M1, -_E2M1]), np.arange(256)
    pairs = np.stack([signed[codes % 16], signed[codes // 16]], axis=1)
    with np.errstate(over="ignore", invalid="ignore"):  # The last scale stands for no number.
        values = pairs * np.ldexp(np.float32(1), codes[:, None, None] - 127)
        return values.astype(bfloat16()).view(np.uint32).ravel()


def _is_mxfp4(name: str, with_blocks: Safetensors, with_scales: Safetensors) -> bool:
    shape = with_blocks.shapes[name + _BLOCKS]
    are_bytes = with_blocks.is_bytes(name + _BLOCKS) and with_scales.is_bytes(name + _SCALES)
    return are_bytes and shape[3:] == (16,) and with_scales.shapes[name + _SCALES] == shape[:3]
