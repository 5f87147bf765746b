"""Token files on disk: our prepared folders, and nanoGPT's bare `.bin` files.

A prepared folder holds `tokens.bin`, `offsets.bin` if its tokens are separate samples, the tokenizer, and a manifest.
The manifest is written last, so a folder that has one is complete.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.data.tokenizers import SAVED_FILE, Tokenizer
from jsparse.formats.atomic import atomic_write

VERSION = 1
MANIFEST, TOKENS, OFFSETS = "jsparse_tokens.json", "tokens.bin", "offsets.bin"
FILES = (MANIFEST, TOKENS, OFFSETS, SAVED_FILE)

_SAMPLE_TYPE, _OFFSET_TYPE = np.dtype("<i4"), np.dtype("<i8")
_STREAM_TYPES = (np.dtype("<u2"), np.dtype("<u4"))


@dataclass(frozen=True)
class TokenFile:
    """Memory-mapped tokens: one stream, or samples that `offsets` bounds."""

    path: Path
    tokens: np.ndarray  # [n]
    offsets: np.ndarray | None  # [samples + 1]
    largest_id: int
    checksum: str
    tokenizer_fingerprint: str | None = None
    source: str | None = None
    notes: tuple[str, ...] = ()


def is_prepared(path: Path) -> bool:
    """Whether `path` is a folder that `write_folder` has completed."""
    return (path / MANIFEST).is_file()


def write_folder(
    folder: Path,
    arrays: Iterable[np.ndarray],
    tokenizer: Tokenizer,
    *,
    samples: bool,
    source: str,
    notes: Sequence[str],
) -> None:
    """Store `arrays` as one stream, or each as a sample. `notes` is read once they are used up."""
    dtype = _SAMPLE_TYPE if samples else _stream_type(tokenizer)
    offsets, count = bytearray(_OFFSET_TYPE.itemsize), 0
    with atomic_write(folder / TOKENS) as file:
        for array in arrays:
            file.write(array.astype(dtype).tobytes())
            count += len(array)
            if samples:
                offsets += count.to_bytes(_OFFSET_TYPE.itemsize, "little")
    if samples:
        with atomic_write(folder / OFFSETS) as file:
            file.write(offsets)
    tokenizer.save(folder)
    manifest = {
        "version": VERSION,
        "dtype": dtype.str,
        "tokens": count,
        "sha256": _open(folder, dtype).checksum,
        "tokenizer": tokenizer.fingerprint,
        "source": source,
        "notes": list(notes),
    }
    with atomic_write(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=2).encode() + b"\n")


def open_folder(folder: Path) -> TokenFile:
    """A prepared folder, after holding its content against its checksum."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == VERSION:
            return _open_described(folder, manifest)
    except (ValueError, KeyError, TypeError, RecursionError, FileNotFoundError) as error:
        cause = f"its manifest lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{folder} is damaged ({cause}); delete it and run jsparse prepare again") from None
    raise ValueError(
        f"{folder} holds token files of version {manifest['version']}, and this jsparse reads {VERSION}; "
        "upgrade jsparse or prepare the text again"
    )


def open_bin(path: Path, tokenizer: Tokenizer) -> TokenFile:
    """A file of bare ids, as nanoGPT writes it, of the type that fits the vocabulary."""
    dtype = _stream_type(tokenizer)
    tokens = _map(path, dtype)
    return TokenFile(path, tokens, None, *_scan(path, dtype))


def _stream_type(tokenizer: Tokenizer) -> np.dtype:
    return _STREAM_TYPES[tokenizer.vocab_size > 2**16]


def _open_described(folder: Path, manifest: dict[str, Any]) -> TokenFile:
    types = {dtype.str: dtype for dtype in (*_STREAM_TYPES, _SAMPLE_TYPE)}
    if manifest["dtype"] not in types:
        raise ValueError(f"its type is none of {', '.join(types)}")
    described = {"tokenizer_fingerprint": str(manifest["tokenizer"]), "source": str(manifest["source"])}
    found = _open(folder, types[manifest["dtype"]], notes=tuple(map(str, manifest["notes"])), **described)
    if len(found.tokens) != manifest["tokens"]:
        raise ValueError(f"{TOKENS} holds {len(found.tokens)} tokens, not {manifest['tokens']}")
    if found.checksum != manifest["sha256"]:
        raise ValueError("its checksum is wrong")
    return found


def _open(folder: Path, dtype: np.dtype, **described: Any) -> TokenFile:
    tokens = _map(folder / TOKENS, dtype)
    offsets = _map(folder / OFFSETS, _OFFSET_TYPE) if dtype == _SAMPLE_TYPE else None
    return TokenFile(folder, tokens, offsets, *_scan(folder / TOKENS, dtype, offsets), **described)


def _map(path: Path, dtype: np.dtype) -> np.ndarray:
    size = path.stat().st_size
    if size % dtype.itemsize:
        raise ValueError(f"{path} has {size} bytes, so it is cut off or does not hold {dtype.name} ids; copy it again")
    return np.memmap(path, dtype, "r") if size else np.zeros(0, dtype)


def _scan(path: Path, dtype: np.dtype, offsets: np.ndarray | None = None) -> tuple[int, str]:
    """The largest id, and the SHA-256 of tokens and offsets. Reading through the map would count as memory in use."""
    largest, digest = 0, hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            largest = max(largest, int(np.frombuffer(block, dtype).max()))
    if offsets is not None:
        digest.update(offsets.data)
    return largest, digest.hexdigest()
