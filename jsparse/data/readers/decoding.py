"""From a file's bytes to text, piece by piece: gzip, byte-order marks, encodings and line ends."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from jsparse.checks import check_encoding

PIECE_BYTES = 1 << 18
MAX_RECORD_CHARACTERS = 1 << 28

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_UNPACK, _RENAME, _CONVERT = "unpack it first (only gzip is read directly)", "end its name in", "save its text"
_BINARY = {
    rb"PK\x03\x04": ("a zip file", f"{_UNPACK}, or if it is a spreadsheet save it as CSV"),
    rb"\xfd7zXZ\x00": ("an xz file", _UNPACK),
    rb"\x28\xb5\x2f\xfd": ("a zstd file", _UNPACK),
    rb"BZh\d1AY": ("a bzip2 file", _UNPACK),
    rb".{257}ustar[\x00 ][0 ]": ("a tar file", _UNPACK),
    rb"PAR1[\x00-\x1f]": ("a Parquet file", f"{_RENAME} .parquet"),
    rb"ARROW1\x00|\xff{4}": ("an Arrow file", f"{_RENAME} .arrow"),
    rb"\xd0\xcf\x11\xe0": ("an Office file", f"{_CONVERT} or CSV"),
    rb"%PDF-\d": ("a PDF file", _CONVERT),
    rb"\x89PNG|\xff\xd8\xff|\x93NUMPY|\x89HDF|SQLite format 3\x00|\x80[\x02-\x05]": ("a binary file", _CONVERT),
}
# Random bytes have 7% of these. A text may have a stray one, or a terminal's bells and escapes.
_CONTROLS = re.compile("[\0-\x06\x0e-\x19]")


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text of a file in pieces, without its byte-order mark and with every line end as a line feed.

    `encoding` is for a file that does not show itself to be Unicode, so one value serves a folder of mixed files.
    """
    check_encoding(encoding)
    return _decode(path, _choose_encoding(path, encoding))


def read_lines(pieces: Iterable[str], where: str) -> Iterator[str]:
    """The lines in `pieces`. They end at a line feed only: a record may hold the others at which `splitlines` cuts."""
    held: list[str] = []
    number, length = 1, 0
    for piece in pieces:
        first, *others = piece.split("\n")
        held.append(first)
        check_length(length := length + len(first), f"{where} {number}")
        if others:
            yield "".join(held)
            yield from others[:-1]
            held, number, length = others[-1:], number + len(others), len(others[-1])
    yield "".join(held)


def check_length(length: int, place: str) -> None:
    if length > MAX_RECORD_CHARACTERS:
        raise ValueError(f"{place} passes {MAX_RECORD_CHARACTERS:,} characters; split the record")


def read_whole(path: Path, limit: int) -> str:
    """The text of a file of settings. Reading stops once it passes `limit` characters."""
    pieces, length = [], 0
    try:
        for piece in read_text(path):
            pieces.append(piece)
            if (length := length + len(piece)) > limit:
                break
    except ValueError as error:  # Its advice is `encoding`, which is for the data alone.
        raise ValueError(f"{str(error).rpartition('; ')[0]}; save it as UTF-8 text") from None
    if length > limit:
        raise ValueError(f"{path} passes the limit of {limit:,} characters; check that it is the right file")
    return "".join(pieces)


def _choose_encoding(path: Path, given: str | None) -> str:
    head = next(_read_bytes(path), b"")
    for start, (name, mend) in _BINARY.items():
        if re.match(start, head, re.DOTALL):
            raise ValueError(f"{path} is {name}; {mend}")
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    if b"\0" not in head:
        return given if given and not _is_utf8_beyond_ascii(_read_bytes(path)) else "utf-8"
    if not given:
        raise ValueError(
            f"{path}: byte offset {head.index(0)} is zero, which is rare in UTF-8 text; "
            "if this is text, name its encoding with `encoding` (such as utf-16-le or utf-8)"
        )
    return given


def _is_utf8_beyond_ascii(blocks: Iterable[bytes]) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        return sum(not decoder.decode(block, not block).isascii() for block in itertools.chain(blocks, [b""])) > 0
    except UnicodeDecodeError:
        return False


def _decode(path: Path, encoding: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    position = 0
    for block in itertools.chain(_read_bytes(path), [b""]):
        first, position = position == 0, position + len(block)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            # The error's bytes end where this block ends, but may begin with what was left of the block before.
            offset = position - len(error.object) + error.start if isinstance(error, UnicodeDecodeError) else 0
            raise ValueError(
                f"{path}: byte offset {offset} is not valid {encoding.upper()}; "
                "name the file's encoding with `encoding` (such as cp1252 or latin-1)"
            ) from None
        if first and len(_CONTROLS.findall(text)) > max(2, len(text) // 50):
            raise ValueError(
                f"{path} is full of control characters as {encoding.upper()}, so it is binary or has another encoding; "
                "give a file of text, or the right `encoding`"
            )
        if text := text.removeprefix("\ufeff") if first else text:
            yield text


def _read_bytes(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            while block := stream.read(PIECE_BYTES):
                yield block
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a damaged or cut-off gzip file ({error}); copy it again") from None
