"""LoRA's adapters on the host, whichever file they come from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jsparse.io.tensors import Shapes, Tensors

NO_TENSORS = Tensors({}, dict[str, np.ndarray]().__getitem__)


class Pair(NamedTuple):
    """LoRA's two matrices. A multiple of `b @ a` is added to the rows of a weight that begin at `start`."""

    start: int
    a: np.ndarray
    """`[rank, in]`."""
    b: np.ndarray
    """`[rows, rank]`."""

    @property
    def rows(self) -> range:
        return range(self.start, self.start + len(self.b))


class Adapted(NamedTuple):
    """A model as its unpadded weights, and the pairs that are added to some of its matrices."""

    frozen: Tensors
    pairs: Mapping[str, Sequence[Pair]]
    """Those of one matrix act on different rows."""
    scale: float
    """It multiplies every `b @ a`."""
    in_base: frozenset[str]
    """The names of the frozen weights that are the base's own."""

    def merged(self) -> Tensors:
        shapes = {name: self.frozen.shapes[name] for name in self.pairs}
        return self.frozen.replaced(shapes, lambda name: merged(self.frozen[name], self.pairs[name], self.scale))


def only(tensors: Tensors, names: Iterable[str]) -> Tensors:
    """Return those of the `tensors` that have these names."""
    return Tensors({name: tensors.shapes[name] for name in sorted(names)}, tensors.__getitem__, tensors.rows)


def merged(matrix: Any, pairs: Sequence[Pair], scale: float = 1) -> np.ndarray:
    """Return `matrix` with its `pairs` added, in float32 at least. In bfloat16 the sum would lose small updates."""
    total = np.zeros(matrix.shape, np.result_type(matrix.dtype, np.float32))
    for pair in pairs:
        np.matmul(pair.b * scale, pair.a, out=total[pair.rows.start : pair.rows.stop])
    return np.add(np.asarray(matrix), total, out=total)


def pair_within(pairs: Sequence[Pair], rows: range) -> Pair | None:
    """Return one pair that does to `rows` what `pairs` do, or `None` if they leave those alone.

    Its rank is the sum of theirs, less the columns of `b` that are zero there. A pair that never trained keeps all.
    """
    downs, ups = [], []
    for pair in pairs:
        first, last = max(rows.start, pair.start), min(rows.stop, pair.rows.stop)
        if first < last:
            b = pair.b[first - pair.start : last - pair.start]
            used = b.any(axis=0) | (not pair.b.any())
            downs.append(pair.a[used])
            ups.append(np.pad(b[:, used], ((first - rows.start, rows.stop - last), (0, 0))))
    return Pair(rows.start, np.vstack(downs), np.hstack(ups)) if sum(map(len, downs)) else None


def adapter_shapes(weight: str, columns: int, parts: Sequence[range], rank: int) -> Shapes:
    """Return the shapes of the two parameters that a `LoRALinear` has beside `weight`, for the rows of its `parts`."""
    layer = weight.removesuffix("weight")
    return {f"{layer}lora_a": (rank * len(parts), columns), f"{layer}lora_b": (sum(map(len, parts)), rank)}


def pairs_in(params: Mapping[str, Any], weight: str, parts: Sequence[range]) -> list[Pair]:
    """Return the pairs in those two parameters."""
    a, b = (np.asarray(params[weight.removesuffix("weight") + name]) for name in ("lora_a", "lora_b"))
    pieces = np.split(a, len(parts)), np.split(b, np.cumsum(list(map(len, parts)))[:-1])
    return [Pair(part.start, *pair) for part, *pair in zip(parts, *pieces, strict=True)]
