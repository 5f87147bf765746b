"""From a file's bytes to text, piece by piece."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import webencodings

PIECE_BYTES = 1 << 18
MAX_RECORD_CHARACTERS = 1 << 28

# Random bytes have 7% of these. A text may have a stray one, or a terminal's bells and escapes.
_CONTROLS = re.compile("[\0-\x06\x0e-\x19]")
_MEND = "if it is text, name its `encoding` (such as cp1252, shift_jis or utf-16-le) or save it as UTF-8"


def read_text(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield the text of a file in pieces, with every line end as a line feed.

    A byte-order mark wins over `encoding`, whose default is UTF-8. A file whose name ends in .gz is unpacked.
    """
    named = webencodings.Encoding(encoding or "utf-8", codecs.lookup(encoding or "utf-8"))
    decoder: Any = webencodings.IncrementalDecoder(named, errors="strict")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    bytes_read = 0
    for number, block in enumerate(itertools.chain(_read_blocks(path), [b""])):
        bytes_read += len(block)
        try:
            text = newlines.decode(block, final=not block)
        except UnicodeError as error:
            # The error's bytes end where this block ends, but may begin with what was left of the block before.
            offset = bytes_read - len(error.object) + error.start if isinstance(error, UnicodeDecodeError) else 0
            name = decoder.encoding.name.upper()
            raise ValueError(f"{path}: byte offset {offset} is not valid {name}; {_MEND}") from None
        if number == 0 and len(_CONTROLS.findall(text)) > max(1, len(text) // 50):
            raise ValueError(f"{path} is full of control characters as {decoder.encoding.name.upper()}; {_MEND}")
        if text:
            yield text


def read_lines(pieces: Iterable[str], where: str) -> Iterator[str]:
    """Yield the lines in `pieces`. Only a line feed ends one: a record may hold the others that `splitlines` knows."""
    unfinished: list[str] = []
    number, length = 1, 0
    for piece in pieces:
        first, *others = piece.split("\n")
        unfinished.append(first)
        length += len(first)
        check_length(length, f"{where} {number}")
        if others:
            yield "".join(unfinished)
            yield from others[:-1]
            unfinished, number, length = others[-1:], number + len(others), len(others[-1])
    yield "".join(unfinished)


def check_length(length: int, place: str) -> None:
    if length > MAX_RECORD_CHARACTERS:
        raise ValueError(f"{place} passes {MAX_RECORD_CHARACTERS:,} characters; split the record")


def read_whole(path: Path, limit: int) -> str:
    """Return the text of a file of settings, which may have `limit` characters."""
    text = ""
    try:
        for piece in read_text(path):
            text += piece
            if len(text) > limit:
                break
    except ValueError as error:  # `encoding` is for the data alone.
        raise ValueError(str(error).replace(_MEND, "save it as UTF-8 text")) from None
    if len(text) > limit:
        raise ValueError(f"{path} passes the limit of {limit:,} characters; check that it is the right file")
    return text


def _read_blocks(path: Path) -> Iterator[bytes]:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        try:
            while block := file.read(PIECE_BYTES):
                yield block
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            mend = "copy it again, or if it is unpacked already, remove .gz from its name"
            raise ValueError(f"{path} is a damaged or cut-off gzip file ({error}); {mend}") from None
