"""`.smtx` files of the Deep Learning Matrix Collection: a pattern without values.

There are three lines: `rows, columns, entries`; the row offsets; and the 0-based columns.
"""

from typing import BinaryIO, TextIO

import numpy as np
import scipy.sparse

from jsparse.sparse.pattern import checked_size

_CHARACTERS_PER_NUMBER = 32
_SLACK = 2**16


def read_smtx(file: TextIO) -> scipy.sparse.csr_array:
    """Return the file's pattern, with the value 1 at every entry."""
    height, width, nnz = map(int, _read_numbers(file, 3, "sizes (rows, columns, entries)"))
    if nnz < 0:
        raise ValueError(f"it promises {nnz} entries; mend its first line")
    shape = checked_size((height, width), nnz)
    offsets = _read_numbers(file, height + 1, "row offsets")
    if offsets[0] != 0 or offsets[-1] != nnz or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"its row offsets must rise from 0 to its {nnz:,} entries; mend its first or second line")
    columns = _read_numbers(file, nnz, "column indices")
    if _next_line(file, 0):
        raise ValueError(f"it goes on after the {nnz:,} entries that it promises; remove the rest")
    outside = (columns < 0) | (columns >= width)
    if outside.any():
        raise ValueError(f"column {columns[outside][0]} is out of range; columns run from 0 to {width - 1}")
    return scipy.sparse.csr_array((np.ones(nnz), columns, offsets), shape=shape)


def write_smtx(file: BinaryIO, matrix: scipy.sparse.csr_array) -> None:
    file.write(f"{matrix.shape[0]}, {matrix.shape[1]}, {matrix.nnz}\n".encode())
    for numbers in (matrix.indptr, matrix.indices):
        file.write(" ".join(map(str, numbers.tolist())).encode() + b"\n")


def _read_numbers(file: TextIO, count: int, what: str) -> np.ndarray:
    line = _next_line(file, count) if count else ""
    try:
        numbers = np.loadtxt([line], np.int64, comments=None, ndmin=1) if line else np.zeros(0, np.int64)
    except ValueError:
        raise ValueError(f"its {what} must be whole numbers, but that line is {line[:40]!r}...") from None
    if len(numbers) != count:
        raise ValueError(f"it must hold {count:,} {what} but holds {len(numbers):,}; it may be cut off or damaged")
    return numbers


def _next_line(file: TextIO, count: int) -> str:
    """Return the next line that holds more than blanks and a comment.

    It may be only as long as `count` numbers need.
    """
    limit = count * _CHARACTERS_PER_NUMBER + _SLACK
    while line := file.readline(limit + 1):
        if len(line) > limit:
            raise ValueError(f"a line is too long for the {count:,} numbers that it must hold; mend the sizes")
        if content := line.partition("%")[0].partition("#")[0].replace(",", " ").strip():
            return content
    return ""
