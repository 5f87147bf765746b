"""Sparse matrices on disk: Matrix Market, `.smtx` and scipy's `.npz`."""

import codecs
import functools
import gzip
import io
import math
import os
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
from jax import Array
from numpy.typing import ArrayLike

from jsparse.atomic import atomic_write
from jsparse.sparse.matrix_market import read_matrix_market
from jsparse.sparse.pattern import MAX_NNZ, CSRPattern, check_pattern, checked_size, csr_from_scipy
from jsparse.sparse.smtx import read_smtx, write_smtx

_WRITERS: dict[str, Callable[[Any, scipy.sparse.csr_array], None]] = {
    ".mtx": functools.partial(scipy.io.mmwrite, symmetry="general"),
    ".smtx": write_smtx,
    ".npz": scipy.sparse.save_npz,
}


def load_csr(path: str | os.PathLike[str]) -> tuple[CSRPattern, Array]:
    """Read a pattern and float32 values [nnz] from a Matrix Market, `.smtx` or scipy `.npz` file, gzipped or not.

    Entries are sorted, repeated ones are summed, and zeros keep their place. Where the file has no values they are 1.
    """
    if not Path(path).is_file():
        raise ValueError(f"{path} does not exist or is not a file; give the path of an .mtx, .smtx or .npz file")
    try:
        return csr_from_scipy(_read(Path(path)))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    except PermissionError:
        raise
    except (EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path}: it is cut off or damaged ({error}); copy it again") from None


def save_csr(path: str | os.PathLike[str], pattern: CSRPattern, values: ArrayLike) -> None:
    """Write `values` [nnz] at `pattern`, atomically, as the name says: `.mtx`, `.smtx` or `.npz`, and perhaps `.gz`.

    `load_csr` gives the same bits back. `.smtx` holds only the pattern, so its values must all be 1.
    """
    check_pattern(pattern)
    kind, matrix = _kind(Path(path)), pattern.to_scipy(values)
    if kind not in _WRITERS:
        raise ValueError(f"cannot write {path}: its name must end in {', '.join(_WRITERS)}, with or without .gz")
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"cannot write {path}: some values are not finite; replace them")
    if kind == ".smtx" and (matrix.data != 1).any():
        raise ValueError(f"cannot write {path}: .smtx holds no values; use .mtx or .npz, or pass values that are all 1")
    content = io.BytesIO()
    _WRITERS[kind](content, matrix)
    with atomic_write(path) as file:
        zipped = Path(path).suffix.lower() == ".gz"
        file.write(gzip.compress(content.getbuffer(), 6, mtime=0) if zipped else content.getbuffer())


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read(path: Path) -> Any:
    """Read the matrix for scipy. The content tells the format, and the name counts only if the content is unclear."""
    with path.open("rb") as raw:
        file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        start = file.read(4096)
        file.seek(0)
        if start.startswith(b"PK"):
            return _read_npz(file)
        if start[257:262] == b"ustar":
            raise ValueError("it is a tar archive; unpack it, and give the matrix inside")
        encoding = "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        opening = start.decode(encoding, "replace").lstrip().lower()
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            if "matrixmarket" in opening or _kind(path) == ".mtx":
                return read_matrix_market(text)
            if opening[:1].isdecimal() or _kind(path) == ".smtx":
                return read_smtx(text)
    raise ValueError("it is not a Matrix Market, .smtx or scipy .npz file; convert it to one of them")


def _read_npz(file: Any) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                _check_member(archive, member)
            checked_size(np.load(archive.open("shape.npy")).tolist(), 0)
        file.seek(0)
        return scipy.sparse.load_npz(file)
    except (KeyError, TypeError, AttributeError, NotImplementedError, RuntimeError):
        raise ValueError("it is a zip file but no sparse matrix; write it with scipy.sparse.save_npz") from None


def _check_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """numpy allocates what an array's header claims before it reads the data, so look at the claim first."""
    formats = np.lib.format
    with archive.open(member) as array:
        if not member.filename.endswith(".npy"):
            raise KeyError(member.filename)
        first_version = formats.read_magic(array) == (1, 0)
        shape, _, dtype = (formats.read_array_header_1_0 if first_version else formats.read_array_header_2_0)(array)
    count = math.prod(shape)
    if count > 2 * MAX_NNZ:  # `coords` holds two numbers for each entry.
        raise ValueError(f"{member.filename} claims {count:,} numbers, beyond the limit of {MAX_NNZ:,} entries")
    if count * dtype.itemsize > member.file_size:
        raise ValueError(f"{member.filename} promises {count:,} numbers but holds fewer; save the matrix again")
