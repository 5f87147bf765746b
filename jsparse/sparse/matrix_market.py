"""Matrix Market files: a banner, a size line, and then one entry a line.

The numbers are parsed by `numpy.loadtxt`. `scipy.io.mmread` refuses comments among the entries, and stops at the
first character that it does not expect without a word: it reads both `1,5` and `1.5D+02` as something else.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import numpy as np
import scipy.sparse

from jsparse.sparse.pattern import checked_size

MAX_LINE = 2**16
_BLOCK = 2**20
_MIRROR_SIGN = {"general": 0, "symmetric": 1, "hermitian": 1, "skew-symmetric": -1}
_BANNER = re.compile(r"%+\s*matrixmarket\b(.*)")
_COMMENT = re.compile(r"[%#].*")
_FORTRAN_EXPONENT = str.maketrans("dD", "ee")


class _Header(NamedTuple):
    shape: tuple[int, int]
    entries: int
    coordinate: bool
    has_values: bool
    mirror_sign: int


def read_matrix_market(file: TextIO) -> scipy.sparse.coo_array:
    """Return the entries that the file lists, and their mirror images if it is symmetric or skew."""
    header, lines_read = _read_header(file)
    fields: list[tuple[str, type]] = [("row", np.int64), ("column", np.int64)] if header.coordinate else []
    if header.has_values:
        fields.append(("value", np.float64))
    table = _read_entries(file, np.dtype(fields), header.entries, lines_read)
    rows, columns = _coordinates(table, header.shape) if header.coordinate else _array_order(header)
    values = table["value"] if header.has_values else np.ones(len(table))
    if header.mirror_sign:
        off_diagonal = rows != columns
        if header.mirror_sign < 0 and values[~off_diagonal].any():
            raise ValueError("it is skew-symmetric but has a value on the diagonal; remove it, or declare it general")
        position, mirrored = rows * header.shape[1] + columns, columns * header.shape[1] + rows
        if np.isin(position[rows < columns], mirrored[rows > columns]).any():
            raise ValueError("it lists an entry and its mirror image, which would count twice; declare it general")
        rows, columns = np.append(rows, columns[off_diagonal]), np.append(columns, rows[off_diagonal])
        values = np.append(values, header.mirror_sign * values[off_diagonal])
    return scipy.sparse.coo_array((values, (rows, columns)), shape=header.shape)


def _read_header(file: TextIO) -> tuple[_Header, int]:
    """Return what the banner and the size line say, and the size line's number."""
    words = None
    for number, line in enumerate(iter(lambda: _read_line(file), ""), 1):
        banner, size = _BANNER.match(line.strip().lower()), _COMMENT.sub("", line).split()
        if words is None and banner:
            words = banner[1].split()
        elif size:
            if words is not None:
                return _parse_header(words, size), number
            break
    missing = "banner such as '%%MatrixMarket matrix coordinate real general'" if words is None else "size line"
    raise ValueError(f"it has no {missing} before its entries; add one")


def _parse_header(banner: list[str], size: list[str]) -> _Header:
    if "complex" in banner:
        raise ValueError("its values are complex; save the real part or the magnitude")
    kind, layout, field, symmetry = (*banner, "", "", "", "")[:4]
    fields = ["real", "double", "integer", "unsigned-integer"] + (["pattern"] if layout == "coordinate" else [])
    for word, allowed in (
        (kind, ["matrix"]),
        (layout, ["coordinate", "array"]),
        (field, fields),
        (symmetry, _MIRROR_SIGN),
    ):
        if word not in allowed:
            raise ValueError(f"its banner has {word[:40]!r} where it needs one of: {', '.join(allowed)}")
    names = ["rows", "columns", "entries"][: 3 if layout == "coordinate" else 2]
    if len(size) != len(names) or not all(word.isdecimal() and len(word) < 40 for word in size):
        raise ValueError(f"its size line is {' '.join(size)[:60]!r}; it must be whole numbers: {' '.join(names)}")
    height, width, *count = map(int, size)
    sign = _MIRROR_SIGN[symmetry]
    if sign and height != width:
        raise ValueError(f"it is {symmetry} but {height} x {width}; mend the size line, or declare it general")
    in_array = height * (height + sign) // 2 if sign else height * width
    entries = count[0] if count else in_array
    shape = checked_size((height, width), entries * (2 if sign else 1))
    return _Header(shape, entries, layout == "coordinate", field != "pattern", sign)


def _read_entries(file: TextIO, fields: np.dtype, promised: int, lines_read: int) -> np.ndarray:
    """Read one record a line. Memory follows what the file holds, not what it promises."""
    tables, count = [np.zeros(0, fields)], 0
    for block in _blocks(file):
        text = _COMMENT.sub("", block).translate(_FORTRAN_EXPONENT)
        try:
            tables.append(_parse(text, fields))
        except ValueError:
            index = _first_bad_line(text.split("\n"), fields)
            line, wanted = block.split("\n")[index].strip()[:60], " ".join(fields.names or ())
            raise ValueError(
                f"line {lines_read + index + 1} is {line!r}; it must be '{wanted}', with blanks between the numbers, "
                "indices in plain digits and a point for decimals"
            ) from None
        count, lines_read = count + len(tables[-1]), lines_read + block.count("\n")
        if count > promised:
            raise ValueError(f"it holds more than the {promised:,} entries that it promises; mend its size line")
    if count < promised:
        raise ValueError(f"it promises {promised:,} entries but holds {count:,}; it may be cut off, so copy it again")
    return np.concatenate(tables)


def _blocks(file: TextIO) -> Iterator[str]:
    while block := file.read(_BLOCK):
        yield block + _read_line(file)


def _read_line(file: TextIO) -> str:
    line = file.readline(MAX_LINE + 1)
    if len(line) > MAX_LINE:
        raise ValueError(f"a line is beyond the limit of {MAX_LINE:,} characters; put each entry on a line of its own")
    return line


def _parse(text: str, fields: np.dtype) -> np.ndarray:
    return np.loadtxt(text.split("\n"), fields, comments=None, ndmin=1) if text.strip() else np.zeros(0, fields)


def _first_bad_line(lines: list[str], fields: np.dtype) -> int:
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        try:
            _parse("\n".join(lines[low:middle]), fields)
            low = middle
        except ValueError:
            high = middle
    return low


def _coordinates(table: np.ndarray, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    for name, size in zip(("row", "column"), shape, strict=True):
        outside = np.flatnonzero((table[name] < 1) | (table[name] > size))
        if len(outside):
            index = table[name][outside[0]]
            raise ValueError(f"entry {outside[0] + 1} has {name} {index}, out of range; {name}s run from 1 to {size}")
    return table["row"] - 1, table["column"] - 1


def _array_order(header: _Header) -> tuple[np.ndarray, np.ndarray]:
    """An array is listed column by column: all of it, or its lower triangle, which if skew lacks the diagonal."""
    height = header.shape[0]
    if header.mirror_sign:
        columns, rows = np.triu_indices(height, int(header.mirror_sign < 0))
    else:
        columns, rows = np.divmod(np.arange(header.entries), height)
    return rows, columns
