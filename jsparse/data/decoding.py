"""From a file's bytes to text, piece by piece: gzip, byte-order marks, encodings and line ends."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from jsparse.checks import check_encoding

PIECE_BYTES = 1 << 18

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_PACKED = {b"PK\x03\x04": "zip", b"\xfd7zXZ\x00": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh91AY": "bzip2"}


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text of a file in pieces, without its byte-order mark and with every line end as a line feed.

    `encoding` is for a file that does not show itself to be Unicode, so one value serves a folder of mixed files.
    """
    check_encoding(encoding)
    return _decode(path, _choose_encoding(path, encoding))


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
    for start, name in _PACKED.items():
        if head.startswith(start):
            raise ValueError(f"{path} is a {name} file; unpack it first (only gzip is read directly)")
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
