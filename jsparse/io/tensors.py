"""Named tensors that are read one at a time, and safetensors files of them."""

import contextlib
import functools
import hashlib
import json
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jsparse import migrations
from jsparse.atomic import atomic_write

Shapes = Mapping[str, tuple[int, ...]]

FLOAT_TYPES = ("float64", "float32", "float16", "bfloat16")
HELD_BYTES = 5 * 10**9
"""The most that an export gathers in memory before it writes."""

_FLOATS = ("F64", "F32", "F16", "BF16")
_WRITTEN_TYPES = {
    "int64": "I64",
    "float64": "F64",
    "float32": "F32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
}
"""The format's names for the types, in the order in which its library lays tensors out, so that all are aligned."""
_TYPES = {theirs: ours for ours, theirs in _WRITTEN_TYPES.items()} | {"F8_E4M3": "float8_e4m3fn"}
_THREADS = min(16, os.cpu_count() or 1)
_WEIGHTS_AHEAD, _SHARE_AHEAD = 2**28, 1 / 24
"""The larger of these is read ahead. One tensor of experts may hold more than the first."""
_ROUNDED_AT_ONCE = 2**17  # These stay in the cache. A random draw serves four values, so it is a multiple of that.
_CHECKSUMS = "checksums.jsparse"
"""The entry of a file's metadata that holds the SHA-256 of each tensor, and of the other entries."""


class Tensors(Mapping[str, np.ndarray]):
    """Tensors by name. Every access reads anew and nothing is kept, so a model need not fit in the host's memory."""

    def __init__(
        self,
        shapes: Shapes,
        read: Callable[[str], np.ndarray],
        read_rows: Callable[[str, slice], np.ndarray] | None = None,
    ) -> None:
        self.shapes, self._read = shapes, read
        self.rows = read_rows or (lambda name, rows: read(name)[rows])
        """It gives `self[name][rows]`, without reading the other rows where the file allows that."""

    def replaced(self, shapes: Shapes, read: Callable[[str], np.ndarray]) -> "Tensors":
        """Return these tensors with those of `shapes` added, or put in the place of those of the same names."""
        others = Tensors(shapes, read)
        return Tensors(
            {**self.shapes, **shapes},
            lambda name: (others if name in others else self)[name],
            lambda name, rows: (others if name in others else self).rows(name, rows),
        )

    def mapped(self, change: Callable[[str, np.ndarray], np.ndarray], *, by_rows: bool = False) -> "Tensors":
        """Return the tensors as `change(name, tensor)` gives them. With `by_rows` it may be given just some rows."""
        read_rows = (lambda name, rows: change(name, self.rows(name, rows))) if by_rows else None
        return Tensors(self.shapes, lambda name: change(name, self[name]), read_rows)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.shapes:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


class Safetensors(Tensors):
    """A safetensors file. It is opened for each read, so threads read side by side. `advice` ends every error."""

    def __init__(self, path: Path, advice: str) -> None:
        self.path, self._advice, self._check_same = path, advice, watch(path)
        with self._open() as file:
            self.metadata: dict[str, str] = file.metadata() or {}
            names = file.keys()
        with path.open("rb") as stream:  # The library has checked the header, but does not tell the offsets.
            entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            self._starts = {name: stream.tell() + entries[name]["data_offsets"][0] for name in names}
        self._types = {name: entries[name]["dtype"] for name in names}
        shapes = {name: tuple(entries[name]["shape"]) for name in names}
        super().__init__(shapes, self._tensor, self._tensor_rows)

    def check_floats(self, *names: str) -> None:
        for name in names:
            if self._types[name] not in _FLOATS:
                raise ValueError(f"{self.path}: {name} has type {self._types[name]}; take the unquantised model")

    def is_fp8(self, name: str) -> bool:
        return self._types[name] == "F8_E4M3"

    def is_bytes(self, name: str) -> bool:
        return self._types[name] == "U8"

    def byte_rows(self, name: str, rows: slice) -> np.ndarray:
        """Return some rows of a tensor that `is_bytes`, which no other method reads."""
        return self._read_rows(name, rows, np.dtype(np.uint8))

    def header(self, key: str, format: migrations.Format) -> dict[str, Any] | None:
        """Return the JSON object that `write_safetensors` stored under `key`, in the present version of `format`."""
        if key not in self.metadata:
            return None
        with self.reporting_damage():
            return format.upgraded(json.loads(self.metadata[key]), self.path)

    def reporting_damage(self) -> contextlib.AbstractContextManager[None]:
        return migrations.reporting_damage(self.path, self._advice, "is damaged or from a newer jsparse")

    def _tensor(self, name: str) -> np.ndarray:
        tensor = self._read_from(name, 0, self.shapes[name], self._dtype(name))
        if name in self._checksums and self._checksums[name] != _checksum(tensor):
            raise ValueError(f"{self.path} is damaged, as {name} is not what was written; {self._advice}")
        return tensor

    def _tensor_rows(self, name: str, rows: slice) -> np.ndarray:
        if name in self._checksums:  # Only the whole tensor has one.
            return self._tensor(name)[rows]
        return self._read_rows(name, rows, self._dtype(name))

    def _dtype(self, name: str) -> np.dtype:
        bfloat16()
        if self._types[name] not in _TYPES:
            self.check_floats(name)
        return np.dtype(_TYPES[self._types[name]])

    def _read_rows(self, name: str, rows: slice, dtype: np.dtype) -> np.ndarray:
        count, *row = self.shapes[name]
        wanted = range(count)[rows]
        return self._read_from(name, wanted.start * math.prod(row), (len(wanted), *row), dtype)

    def _read_from(self, name: str, first: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """The library would hold the GIL while it copies, and cannot give FP8 to NumPy."""
        with self.path.open("rb") as file:
            offset = self._starts[name] + first * dtype.itemsize
            data = np.fromfile(file, np.uint8, math.prod(shape) * dtype.itemsize, offset=offset)
            self._check_same()
        return data.view(dtype).reshape(shape)

    @functools.cached_property
    def _checksums(self) -> dict[str, str]:
        """Return the file's checksums, if it has any. Other programs write none."""
        header = self.header(_CHECKSUMS, migrations.CHECKSUMS)
        if header is None:
            return {}
        if header.get("metadata") != _metadata_checksum(self.metadata) or not isinstance(header.get("tensors"), dict):
            raise ValueError(f"{self.path} is damaged, as its header is not what was written; {self._advice}")
        return header["tensors"]

    def _open(self) -> Any:
        self.path.open("rb").close()  # safetensors reports a file that may not be read as missing.
        try:
            return safetensors.safe_open(self.path, "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self.path} is cut off or is not safetensors ({error}); {self._advice}") from None


def read_ahead(tensors: Mapping[str, np.ndarray], names: Iterable[str] = ()) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the tensors of `names`, by default all in sorted order, while threads read a bounded amount ahead."""
    shapes = tensors.shapes if isinstance(tensors, Tensors) else {name: tensors[name].shape for name in tensors}
    ahead: dict[str, Future[np.ndarray]] = {}
    most = max(_WEIGHTS_AHEAD, _SHARE_AHEAD * sum(map(math.prod, shapes.values())))
    with _threads() as threads:
        for name in names or sorted(tensors):
            ahead[name] = threads.submit(tensors.__getitem__, name)
            while sum(math.prod(shapes[waiting]) for waiting in ahead) > most:
                first = next(iter(ahead))
                yield first, ahead.pop(first).result()
        for name in list(ahead):
            yield name, ahead.pop(name).result()


def stacked(count: int, part: Callable[[int], np.ndarray]) -> np.ndarray:
    """Stack `count` parts of one shape in C order. If their types differ, the result is float32.

    Threads fetch and copy them one by one. Held all at once, small parts would stay in malloc's arenas for good.
    """
    first = part(0)
    whole, others = np.empty((count, *first.shape), first.dtype), {}
    bits = f"u{whole.itemsize}"  # NumPy copies its own types faster.

    def fill(index: int) -> None:
        own = part(index) if index else first
        if own.dtype == whole.dtype:
            whole[index].view(bits)[...] = own.view(bits)
        else:
            whole[index], others[index] = 0, own

    with _threads() as threads:
        list(threads.map(fill, range(count)))
    widened = whole.astype(np.float32) if others else whole
    for index, own in others.items():
        widened[index] = own
    return widened


def write_safetensors(path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write the file atomically, with a checksum of each tensor. Equal tensors give equal files.

    Threads compute the checksums during the write, so the header comes last. Its length is known beforehand.
    """
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    order = sorted(contiguous, key=lambda name: (list(_WRITTEN_TYPES).index(contiguous[name].dtype.name), name))
    entries, size = {}, 0
    for name in order:
        tensor = contiguous[name]
        offsets = [size, size + tensor.nbytes]
        entries[name] = {"dtype": _WRITTEN_TYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
        size += tensor.nbytes

    def header(sums: Iterable[str]) -> bytes:
        checksums = {"version": migrations.CHECKSUMS.version, "metadata": _metadata_checksum(metadata)}
        checksums["tensors"] = dict(zip(contiguous, sums, strict=True))
        content = {"__metadata__": dict(sorted((metadata | {_CHECKSUMS: json.dumps(checksums)}).items())), **entries}
        text = json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        return len(text).to_bytes(8, "little") + text

    with atomic_write(path) as file, _threads() as threads:
        sums = threads.map(_checksum, contiguous.values())
        file.seek(len(header([hashlib.sha256().hexdigest()] * len(contiguous))))
        for name in order:
            file.write(contiguous[name].reshape(-1).view(np.uint8).data)
        file.seek(0)
        file.write(header(sums))


def spooled(tensors: Iterable[tuple[str, np.ndarray]], beside: Path) -> dict[str, np.ndarray]:
    """Gather tensors that must be at hand together, though they need not fit in memory.

    Those past `HELD_BYTES` are mapped from a nameless file on the disk of `beside`, which goes when they do.
    """
    held, places, total = {}, {}, 0
    folder = next(parent for parent in beside.absolute().parents if parent.is_dir())
    with contextlib.ExitStack() as stack:
        file = functools.cache(lambda: stack.enter_context(tempfile.TemporaryFile(dir=folder)))
        for name, tensor in tensors:
            total += tensor.nbytes
            if total <= HELD_BYTES:
                held[name] = tensor
            else:
                places[name] = tensor.shape, tensor.dtype, file().tell()
                file().write(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
        pages = np.memmap(file(), mode="r") if places else None
    return held | {name: np.ndarray(shape, dtype, pages, offset) for name, (shape, dtype, offset) in places.items()}


@contextlib.contextmanager
def _threads() -> Iterator[ThreadPoolExecutor]:
    """Yield a pool of threads that drops its waiting work after an error."""
    threads = ThreadPoolExecutor(_THREADS, "jsparse-tensors")
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def rounded_stochastically(name: str, tensor: np.ndarray) -> np.ndarray:
    """Round each float32 value to one of its two neighbours in bfloat16, with the chances that keep its mean.

    A small update leaves most weights nearest to where they began, so rounding to the nearest would undo it. What never
    trained is exact either way. The noise depends only on `name`, so the result is always the same.
    """
    generator, values = np.random.PCG64(zlib.crc32(name.encode())), tensor.reshape(-1)
    rounded = np.empty(values.shape, np.uint16)
    for start in range(0, len(values), _ROUNDED_AT_ONCE):
        part = values[start : start + _ROUNDED_AT_ONCE]
        noise = generator.random_raw(-(-len(part) // 4)).view(np.uint16)[: len(part)]
        noise *= np.isfinite(part)
        np.right_shift(part.view(np.uint32) + noise, 16, out=rounded[start : start + len(part)], casting="unsafe")
    return rounded.view(bfloat16()).reshape(tensor.shape)


def is_finite(tensor: np.ndarray) -> bool:
    """Say whether all values are finite. NumPy is slow on 16-bit floats, so their bits are compared as integers."""
    if tensor.dtype.itemsize != 2 or not tensor.size:
        return bool(np.isfinite(tensor).all())
    infinity = int(np.array(np.inf, tensor.dtype).view(np.uint16))
    return bool(tensor.view(np.int16).max() < infinity and tensor.view(np.uint16).max() < 0x8000 + infinity)


def bfloat16() -> np.dtype:
    """NumPy learns the type from this import, which is too slow for a command that reads no tensor."""
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def float_type(name: str) -> np.dtype:
    """Return the type that one of `FLOAT_TYPES` names."""
    return bfloat16() if name == "bfloat16" else np.dtype(name)


def resized(tensor: np.ndarray, rows: int) -> np.ndarray:
    """Cut `tensor` to `rows`, or pad it with zeros."""
    if rows <= len(tensor):
        return tensor[:rows]
    return np.concatenate([tensor, np.zeros((rows - len(tensor), *tensor.shape[1:]), tensor.dtype)])


def watch(path: Path) -> Callable[[], None]:
    """Return a check that the file has not changed since now, for a reader that opens it again for each tensor."""
    first = _identity(path)

    def check() -> None:
        if _identity(path) != first:
            raise ValueError(f"{path} was replaced while it was being read; try again")

    return check


def _checksum(tensor: np.ndarray) -> str:
    digest = hashlib.sha256(json.dumps([tensor.shape, tensor.dtype.name]).encode())
    digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _metadata_checksum(metadata: Mapping[str, str]) -> str:
    """Hash only our own entries, since other programs add theirs."""
    ours = {key: value for key, value in metadata.items() if key.startswith("jsparse")}
    return hashlib.sha256(json.dumps(ours, sort_keys=True).encode()).hexdigest()


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
