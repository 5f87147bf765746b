"""`.nfv1` files: named float32 tensors.

Four bytes, `LMH2` or `LMH1`, then records up to the end of the file or a name length of zero. A record is the name's
length, the name, the rank, the dimensions, the byte count and the row-major data. All is little-endian; integers are
uint32.
"""

import math
import os
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from jsparse.atomic import atomic_write
from jsparse.io.tensors import Tensors, watch

MAGICS = (b"LMH2", b"LMH1")
MAX_RANK = 32
MAX_NAME_BYTES = 4096


def read_nfv1(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Return the tensors of a file by name, in its order."""
    return dict(open_nfv1(Path(path)))


def open_nfv1(path: Path) -> Tensors:
    """Check every record of the file, and read no values yet."""
    if not path.is_file():
        raise ValueError(f"{path} does not exist or is not a file; give the path of an .nfv1 file")
    check_same, records = watch(path), _records(path)

    def read(name: str) -> np.ndarray:
        start, shape = records[name]
        with path.open("rb") as file:
            check_same()
            return np.fromfile(file, "<f4", math.prod(shape), offset=start).reshape(shape)

    return Tensors({name: shape for name, (_, shape) in records.items()}, read)


def _records(path: Path) -> dict[str, tuple[int, tuple[int, ...]]]:
    """Return each tensor's first byte and shape. Every length is checked against the file's size before it is used."""
    size = path.stat().st_size
    tensors: dict[str, tuple[int, tuple[int, ...]]] = {}

    def refuse(cause: str) -> ValueError:
        return ValueError(f"{path} is cut off or damaged: {cause}; copy or export it again")

    def present(count: int) -> int:
        if count > size - file.tell():
            raise refuse(f"it ends at byte {size}, inside tensor {len(tensors) + 1}")
        return count

    def integers(count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}I", file.read(present(4 * count)))

    def bounded(what: str, limit: int) -> int:
        (value,) = integers(1)
        if value > limit:
            raise refuse(f"tensor {len(tensors) + 1} has a {what} of {value}, and the limit is {limit}")
        return value

    with path.open("rb") as file:
        if file.read(4) not in MAGICS:
            raise ValueError(f"{path} does not begin with LMH2 or LMH1; give a whole .nfv1 file")
        while file.tell() < size:
            length = bounded("name length", MAX_NAME_BYTES)
            if not length:
                break
            name = file.read(present(length)).decode(errors="surrogateescape")
            shape = integers(bounded("rank", MAX_RANK))
            (count,) = integers(1)
            if not shape and not count:  # The C++ writer's tensor that was never allocated.
                shape = (0,)
            if count != 4 * math.prod(shape) or math.prod(filter(None, shape)) >= 2**32:
                raise refuse(f"{count} bytes are not the float32 values of {name!r:.80}, of shape {list(shape)!s:.80}")
            if name in tensors:
                raise refuse(f"it holds {name!r:.80} twice")
            tensors[name] = file.tell(), shape
            file.seek(present(count), os.SEEK_CUR)
    if not tensors:
        raise refuse("it holds no tensor")
    return tensors


def write_nfv1(path: str | os.PathLike[str], tensors: Mapping[str, ArrayLike]) -> None:
    """Write `tensors` in their order, as float32, atomically."""
    if not tensors:
        raise ValueError(f"cannot write {path}: tensors is empty; give at least one")
    with atomic_write(path) as file:
        file.write(MAGICS[0])
        for name, tensor in tensors.items():
            spelled, array = name.encode(errors="surrogateescape"), np.asarray(tensor)
            if not 0 < len(spelled) <= MAX_NAME_BYTES:
                raise ValueError(f"cannot write {path}: the name {name!r} must have 1 to {MAX_NAME_BYTES} bytes")
            if not np.can_cast(array.dtype, np.float32, "same_kind"):
                raise ValueError(f"cannot write {path}: {name!r} is {array.dtype}; give real numbers")
            if array.ndim > MAX_RANK or 4 * array.size >= 2**32:
                raise ValueError(f"cannot write {path}: {name!r} reaches 4 GiB or passes rank {MAX_RANK}; split it")
            file.write(struct.pack("<I", len(spelled)) + spelled)
            file.write(struct.pack(f"<{array.ndim + 2}I", array.ndim, *array.shape, 4 * array.size))
            file.write(array.astype("<f4", copy=False).tobytes())
