"""LoRA's adapters on the host, whichever file they come from."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jsparse.io.tensors import Shapes


class Pair(NamedTuple):
    """It adds a multiple of `b @ a` to the rows of a matrix that begin at `start`."""

    start: int
    a: np.ndarray
    """`[rank, in]`."""
    b: np.ndarray
    """`[rows, rank]`."""

    @property
    def rows(self) -> range:
        return range(self.start, self.start + len(self.b))


def merged(matrix: Any, pairs: Sequence[Pair], scale: float = 1) -> np.ndarray:
    """Return `matrix` with its `pairs` added, in float32 at least. In bfloat16 the sum would lose small updates."""
    total = np.zeros(matrix.shape, np.result_type(matrix.dtype, np.float32))
    for pair in pairs:
        np.matmul(pair.b * scale, pair.a, out=total[pair.rows.start : pair.rows.stop])
    return np.add(np.asarray(matrix), total, out=total)


def adapter_shapes(weight: str, columns: int, parts: Sequence[range], rank: int) -> Shapes:
    """Return the shapes of the two parameters that a `LoRALinear` has beside `weight`, for the rows of its `parts`."""
    layer = weight.removesuffix("weight")
    return {f"{layer}lora_a": (rank * len(parts), columns), f"{layer}lora_b": (sum(map(len, parts)), rank)}


def pairs_in(params: Mapping[str, Any], weight: str, parts: Sequence[range]) -> list[Pair]:
    """Return the pairs in those two parameters."""
    a, b = (np.asarray(params[weight.removesuffix("weight") + name]) for name in ("lora_a", "lora_b"))
    pieces = np.split(a, len(parts)), np.split(b, np.cumsum(list(map(len, parts)))[:-1])
    return [Pair(part.start, *pair) for part, *pair in zip(parts, *pieces, strict=True)]
