"""Token files on disk: our prepared folders, and nanoGPT's bare `.bin` files.

A prepared folder holds `tokens.bin`, `offsets.bin` if its tokens are separate samples, `answers.bin` if only some of
them carry a loss, `records.bin` with the bounds of the records that they came from, `fields.bin` if the samples have
numeric fields, the tokenizer, and a manifest. The manifest is written last, so a folder that has one is complete.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jsparse import migrations
from jsparse.atomic import atomic_write, write_json
from jsparse.config.data import LABEL, PREFERENCES
from jsparse.data.readers.decoding import read_whole
from jsparse.data.readers.documents import Kind
from jsparse.data.tokenizers.loading import SAVED_FILE, Tokenizer

MANIFEST, TOKENS, OFFSETS, ANSWERS = "jsparse_tokens.json", "tokens.bin", "offsets.bin", "answers.bin"
RECORDS, FIELDS = "records.bin", "fields.bin"
FILES = (MANIFEST, TOKENS, OFFSETS, ANSWERS, RECORDS, FIELDS, SAVED_FILE)
LOCK = ".jsparse.lock"
MAX_MANIFEST_CHARACTERS = 1 << 24

_BLOCK = 1 << 20
_SAMPLE_TYPE, _OFFSET_TYPE, _FIELD_TYPE = np.dtype("<i4"), np.dtype("<i8"), np.dtype("<f4")
_STREAM_TYPES = (np.dtype("<u2"), np.dtype("<u4"))


@dataclass(frozen=True)
class TokenFile:
    """Memory-mapped tokens: one stream, or samples that `offsets` bounds."""

    path: Path
    tokens: np.ndarray  # [n]
    offsets: np.ndarray | None  # [samples + 1]
    answers: np.ndarray | None  # uint8 [n]: 1 where a token carries a loss
    largest_id: int
    checksum: str
    tokenizer_fingerprint: str | None = None
    source: str | None = None
    notes: tuple[str, ...] = ()
    chat_template: str | None = None
    records: np.ndarray | None = None  # [records + 1]: where each document begins, or the samples of each chat
    file_starts: tuple[int, ...] = (0,)  # Where the tokens of each of the user's files begin.
    absent_columns: tuple[str, ...] = ()  # The names in `columns` that no record had.
    named_files: Mapping[str, str] = field(default_factory=dict)  # The paths in `notes`, by their index.
    objective: str | None = None  # With "dpo", chosen and rejected samples take turns. With "kto", each has a label.
    fields: Mapping[str, np.ndarray] = field(default_factory=dict)  # float32 [samples], and NaN where one is missing

    def mapped_anew(self) -> np.ndarray:
        """Map the tokens again. What is read through the new map counts as memory in use only while it lives."""
        return np.asarray(_map(self.path / TOKENS if self.path.is_dir() else self.path, self.tokens.dtype))

    def bounds(self, end_of_text: int | None) -> np.ndarray:
        """Return the bounds of the samples, or of a stream's documents: int64 [records + 1]."""
        known = self.records if self.offsets is None else self.offsets
        if known is not None:
            return np.asarray(known)
        blocks = range(0, len(self.tokens), _BLOCK)
        ends = [np.flatnonzero(self.tokens[at : at + _BLOCK] == end_of_text) + at + 1 for at in blocks]
        return np.unique(np.concatenate([[0], *ends, [len(self.tokens)]]))


class Piece(NamedTuple):
    """A part of a stream, or one sample. With `continues` it comes from the same record as the piece before."""

    ids: np.ndarray  # [n]
    answers: np.ndarray | None = None  # bool [n]
    continues: bool = False
    numbers: tuple[float, ...] = ()  # One for each of `Findings.field_names`.


@dataclass
class Findings:
    """What is known only once all pieces are made. `chat_template` is the one that wrote some of them."""

    notes: list[str] = field(default_factory=list)
    chat_template: str | None = None
    file_starts: list[int] = field(default_factory=list)
    absent_columns: list[str] = field(default_factory=list)
    named_files: dict[str, str] = field(default_factory=dict)
    objective: str | None = None
    field_names: list[str] = field(default_factory=list)
    """These two are known from the first record on."""


def is_prepared(path: Path) -> bool:
    """Tell whether `path` is a folder that `write_folder` has completed."""
    return (path / MANIFEST).is_file()


def write_folder(
    folder: Path, pieces: Iterable[Piece], tokenizer: Tokenizer, *, kind: Kind, source: str, findings: Findings
) -> None:
    """Store text as one stream, and otherwise each piece as a sample."""
    dtype = _stream_type(tokenizer) if kind == "text" else _SAMPLE_TYPE
    names = {"text": [TOKENS], "token lists": [TOKENS, OFFSETS]}.get(kind, [TOKENS, OFFSETS, ANSWERS])
    if findings.field_names:
        names.append(FIELDS)
    count = 0
    with ExitStack() as stack:
        files = {name: stack.enter_context(atomic_write(folder / name)) for name in (*names, RECORDS)}
        if OFFSETS in files:
            files[OFFSETS].write(bytes(_OFFSET_TYPE.itemsize))
        for ids, answers, continues, numbers in pieces:
            if not continues:
                files[RECORDS].write(count.to_bytes(_OFFSET_TYPE.itemsize, "little"))
            files[TOKENS].write(ids.astype(dtype).tobytes())
            count += len(ids)
            if OFFSETS in files:
                files[OFFSETS].write(count.to_bytes(_OFFSET_TYPE.itemsize, "little"))
            if answers is not None:
                files[ANSWERS].write(answers.tobytes())
            if numbers:
                files[FIELDS].write(np.array(numbers, _FIELD_TYPE).tobytes())
        files[RECORDS].write(count.to_bytes(_OFFSET_TYPE.itemsize, "little"))
    tokenizer.with_template(findings.chat_template or tokenizer.chat_template).save(folder)
    manifest = {
        "version": migrations.TOKEN_FILES.version,
        "dtype": dtype.str,
        "tokens": count,
        "answers": ANSWERS in names,
        "sha256": _open(folder, dtype, ANSWERS in names, findings.field_names).checksum,
        "tokenizer": tokenizer.fingerprint,
        "source": source,
        "records_sha256": _scan(folder / RECORDS, _OFFSET_TYPE)[1],
        **vars(findings),
    }
    write_json(folder / MANIFEST, manifest)


def open_folder(folder: Path) -> TokenFile:
    """Open a prepared folder, and check its content against its checksum."""
    with migrations.reporting_damage(folder, "delete it and run jsparse prepare again"):
        manifest = json.loads(read_whole(folder / MANIFEST, MAX_MANIFEST_CHARACTERS))
        return _open_described(folder, migrations.TOKEN_FILES.upgraded(manifest, folder))


def open_bin(path: Path, tokenizer: Tokenizer) -> TokenFile:
    """Open a file of bare ids, as nanoGPT writes it, in the type that fits the vocabulary."""
    dtype = _stream_type(tokenizer)
    tokens = _map(path, dtype)
    start = tokens[:4096]
    if len(start) >= 64 and start.any() and not start[1::2].any():
        raise ValueError(f"every second id of {path} is 0, so it holds a wider type; write the ids as {dtype.name}")
    return TokenFile(path, tokens, None, None, *_scan(path, dtype))


def count_answers(folder: Path) -> int:
    """Count the tokens of a prepared folder that are marked as answers."""
    with (folder / ANSWERS).open("rb") as file:
        return sum(block.count(1) for block in iter(lambda: file.read(_BLOCK), b""))


def _stream_type(tokenizer: Tokenizer) -> np.dtype:
    return _STREAM_TYPES[tokenizer.vocab_size > 2**16]


def _open_described(folder: Path, manifest: dict[str, Any]) -> TokenFile:
    types = {dtype.str: dtype for dtype in (*_STREAM_TYPES, _SAMPLE_TYPE)}
    if manifest["dtype"] not in types:
        raise ValueError(f"its type is none of {', '.join(types)}")
    if not isinstance(manifest["chat_template"], str | None):
        raise ValueError("its chat template is not text")
    if manifest.get("objective") not in (None, *PREFERENCES):
        raise ValueError("its objective is unknown")
    found = _open(
        folder,
        types[manifest["dtype"]],
        bool(manifest["answers"]),
        list(map(str, manifest.get("field_names", ()))),
        objective=manifest.get("objective"),
        tokenizer_fingerprint=str(manifest["tokenizer"]),
        source=str(manifest["source"]),
        notes=tuple(str(note).encode().decode() for note in manifest["notes"]),
        chat_template=manifest["chat_template"],
        records=None if manifest["records_sha256"] is None else _map(folder / RECORDS, _OFFSET_TYPE),
        file_starts=tuple(map(int, manifest["file_starts"])),
        absent_columns=tuple(map(str, manifest["absent_columns"])),
        named_files={str(place): str(path) for place, path in dict(manifest["named_files"]).items()},
    )
    if len(found.tokens) != manifest["tokens"]:
        raise ValueError(f"{TOKENS} holds {len(found.tokens)} tokens, not {manifest['tokens']}")
    if found.checksum != manifest["sha256"]:
        raise ValueError("its checksum is wrong")
    if found.records is not None and _scan(folder / RECORDS, _OFFSET_TYPE)[1] != manifest["records_sha256"]:
        raise ValueError(f"the checksum of {RECORDS} is wrong")
    for name, bounds in ((OFFSETS, found.offsets), (RECORDS, found.records)):
        if bounds is not None and ([*bounds[:1], *bounds[-1:]] != [0, len(found.tokens)] or _falls(folder / name)):
            raise ValueError(f"{name} does not rise from 0 to the number of tokens")
    if found.answers is not None and (found.offsets is None or len(found.answers) != len(found.tokens)):
        raise ValueError(f"{ANSWERS} does not hold one byte for each token of the samples")
    samples = -1 if found.offsets is None or found.answers is None else len(found.offsets) - 1
    if any(len(values) != samples for values in found.fields.values()):
        raise ValueError(f"{FIELDS} does not hold the fields of each sample")
    if found.objective and (LABEL not in found.fields or (found.objective == "dpo" and samples % 2)):
        raise ValueError(f"its samples are not those of {found.objective}")
    return found


def _falls(path: Path) -> bool:
    """Tell whether any of the offsets in the file is less than the one before."""
    rows = _BLOCK // _OFFSET_TYPE.itemsize
    blocks = (np.fromfile(path, _OFFSET_TYPE, rows + 1, offset=at) for at in range(0, path.stat().st_size, _BLOCK))
    return any((block[1:] < block[:-1]).any() for block in blocks)


def _open(folder: Path, dtype: np.dtype, masked: bool, field_names: Sequence[str], **described: Any) -> TokenFile:
    tokens = _map(folder / TOKENS, dtype)
    offsets = _map(folder / OFFSETS, _OFFSET_TYPE) if dtype == _SAMPLE_TYPE else None
    answers = _map(folder / ANSWERS, np.dtype(np.uint8)) if masked else None
    others = [folder / name for name, array in ((OFFSETS, offsets), (ANSWERS, answers)) if array is not None]
    if field_names:
        others.append(folder / FIELDS)
        columns = _map(folder / FIELDS, _FIELD_TYPE).reshape(-1, len(field_names)).T
        described["fields"] = dict(zip(field_names, columns, strict=True))
    return TokenFile(folder, tokens, offsets, answers, *_scan(folder / TOKENS, dtype, others), **described)


def _map(path: Path, dtype: np.dtype) -> np.ndarray:
    if not path.is_file():
        raise ValueError(f"{path} is missing or is not a file")
    size = path.stat().st_size
    if size % dtype.itemsize:
        raise ValueError(f"{path} has {size} bytes, so it is cut off or does not hold {dtype.name} ids; copy it again")
    return np.memmap(path, dtype, "r") if size else np.zeros(0, dtype)


def _scan(path: Path, dtype: np.dtype, others: Sequence[Path] = ()) -> tuple[int, str]:
    """Return the largest id and the SHA-256 of all files. They are not mapped, as that counts as memory in use."""
    largest, digest = 0, hashlib.sha256()
    for source in (path, *others):
        with source.open("rb") as file:
            while block := file.read(_BLOCK):
                digest.update(block)
                if source == path:
                    largest = max(largest, int(np.frombuffer(block, dtype).max()))
    return largest, digest.hexdigest()
