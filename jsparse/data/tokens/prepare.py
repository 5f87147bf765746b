"""From files of text, token lists or instructions to a prepared folder, and the cache of such folders."""

import functools
import hashlib
import json
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

import filelock

from jsparse import migrations
from jsparse.config.data import SourceConfig
from jsparse.data import in_memory
from jsparse.data.downloads import cache_folder, private_folder
from jsparse.data.readers.formats import READERS, suffix
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.data.tokens import token_files
from jsparse.data.tokens.encoder import DocumentEncoder
from jsparse.data.tokens.token_files import LOCK, Piece, TokenFile

Progress = Callable[[int], None]
"""Called now and then with the number of tokens written so far."""

READER_VERSION = 3
"""Raise this when records come to be read otherwise, so that their cached tokens are made anew."""

DEFAULT_CACHE_GIB = 50
_LEASES, _LOCK = "token_leases", "tokens.lock"


def prepare(
    files: Sequence[Path],
    config: SourceConfig,
    tokenizer: Tokenizer,
    out: Path | None = None,
    progress: Progress | None = None,
) -> TokenFile:
    """Return the tokens of `files`, written to `out` or the cache unless they are there. A second process waits."""
    source = _source_hash(files, config, tokenizer)
    encoder = functools.partial(DocumentEncoder, files, config, tokenizer)
    if out is not None:
        if not token_files.is_prepared(out):
            _check_free(out)
        prepared = _filled(out, source, encoder, progress, own=True)
    elif in_memory.is_copy(files[0]):  # Tokens decode to their text, so these stay out of the cache.
        prepared = _filled(
            in_memory.own_folder() / in_memory.tokens_name(files[0]), source, encoder, progress, own=False
        )
    else:
        folder = cache_entry(source)
        prepared = _leased(folder, lambda: _filled(folder, source, encoder, progress, own=False))
    return _with_names(prepared, files)


def check_columns(absent: Sequence[str]) -> None:
    """Refuse a name in `columns` that no record has, as the field that was meant would be lost."""
    if absent:
        raise ValueError(f"`columns` names {absent[0]!r}, which no record has; correct it, or leave it out")


def _with_names(prepared: TokenFile, files: Sequence[Path]) -> TokenFile:
    """Make the notes name `files`, as the tokens may have been made from the same bytes under other names."""
    names = {prepared.named_files.get(str(place), ""): str(path) for place, path in enumerate(files)}
    earlier = sorted(filter(None, names), key=len, reverse=True)
    if not earlier:
        return prepared
    named = re.compile(rf"(?<!\S)(?:{'|'.join(map(re.escape, earlier))})(?=[ ,:])")
    return replace(prepared, notes=tuple(named.sub(lambda found: names[found[0]], note) for note in prepared.notes))


def _filled(
    folder: Path, source: str, encoder: Callable[[], DocumentEncoder], progress: Progress | None, *, own: bool
) -> TokenFile:
    """Open `folder`, which is written unless it holds `source`. With `own` it is the user's, and not the cache's."""
    if ready := _finished(folder, source, replace=not own):
        return ready
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        mend = "choose another `out`" if own else "set JSPARSE_CACHE_DIR to a folder that you can write to"
        raise ValueError(f"cannot make {folder} ({error.strerror}); {mend}") from None
    with filelock.FileLock(folder / LOCK):
        if ready := _finished(folder, source, replace=not own):
            return ready
        _clear(folder)
        try:
            documents = encoder()
            _write(folder, documents, source, progress)
            if own:
                check_columns(documents.findings.absent_columns)
        except BaseException:
            _clear(folder)
            raise
    return token_files.open_folder(folder)


def _source_hash(files: Sequence[Path], config: SourceConfig, tokenizer: Tokenizer) -> str:
    """Hash all that decides the tokens. Names and times are left out, so moved files are not read again."""
    choices = {field.name: getattr(config, field.name) for field in fields(SourceConfig)}
    choices |= {"data": list(map(suffix, files)), "tokenizer": [tokenizer.fingerprint, tokenizer.named_tokens]}
    has_records = any(suffix(path) in READERS for path in files)
    choices["chat_template"] = (tokenizer.chat_template or tokenizer.plain_template) if has_records else None
    if config.objective in ("auto", "dpo"):  # They read alike, and a run that is given the first stores the second.
        del choices["objective"]
    digest = hashlib.sha256(
        json.dumps([migrations.TOKEN_FILES.version, READER_VERSION, choices], sort_keys=True).encode()
    )
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _check_free(out: Path) -> None:
    """Refuse a folder with other files. One with our lock is being filled, or was when its process died."""
    names = {path.name for path in out.iterdir()} if out.is_dir() else set()
    if names and not names & {LOCK, token_files.MANIFEST}:
        raise ValueError(f"`out` {out} holds other files; give a new or empty folder")


def _finished(folder: Path, source: str, *, replace: bool) -> TokenFile | None:
    """Open `folder` if it is sound and made from `source`. Other tokens there are an error unless `replace`."""
    if not token_files.is_prepared(folder):
        return None
    try:
        found = token_files.open_folder(folder)
    except ValueError:
        if replace:
            return None
        raise
    if found.source != source and not replace:
        raise ValueError(
            f"`out` {folder} was prepared from other data or settings, or by an earlier jsparse; "
            "delete it or give a new folder"
        )
    return found if found.source == source else None


def _clear(folder: Path) -> None:
    for name in token_files.FILES:
        (folder / name).unlink(missing_ok=True)


def _write(folder: Path, encoder: DocumentEncoder, source: str, progress: Progress | None) -> None:
    def counted() -> Iterator[Piece]:
        count = 0
        for piece in encoder:
            yield piece
            before, count = count, count + len(piece.ids)
            if progress and before >> 16 != count >> 16:
                progress(count)

    token_files.write_folder(
        folder, counted(), encoder.tokenizer, kind=encoder.kind, source=source, findings=encoder.findings
    )


def cache_entry(source: str) -> Path:
    """Return the folder for the tokens with this hash."""
    return cache_folder() / "tokens" / source[:32]


def _leased(folder: Path, fill: Callable[[], TokenFile]) -> TokenFile:
    """Return `fill()`, and keep `folder` while any view of its tokens lives. Evict others if the cache is too large.

    A lease is a lock of the operating system's, so it ends with its process.
    """
    limit, root = _limit(), cache_folder()
    with suppress(OSError):
        private_folder("tokens")
    lease = filelock.FileLock(root / _LEASES / f"{folder.name}.{uuid.uuid4().hex}", thread_local=False)
    with suppress(OSError), filelock.FileLock(root / _LOCK):  # A cache that may only be read still serves.
        lease.acquire()
    try:
        file = fill()
    except BaseException:
        _release(lease)
        raise
    weakref.finalize(file.tokens, _release, lease)
    with suppress(OSError), filelock.FileLock(root / _LOCK):
        os.utime(folder)
        _evict(root, limit)
    return file


def _limit() -> float:
    given = os.environ.get("JSPARSE_TOKEN_CACHE_GIB") or DEFAULT_CACHE_GIB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 2**30
    raise ValueError(f"JSPARSE_TOKEN_CACHE_GIB is {given!r}; set it to a number of GiB, or to inf")


def _release(lease: filelock.BaseFileLock) -> None:
    lease.release()
    with suppress(OSError):
        Path(lease.lock_file).unlink()


def _evict(root: Path, limit: float) -> None:
    """Remove the entries that were used longest ago."""
    used = set()
    for path in list((root / _LEASES).iterdir()):
        try:
            _release(filelock.FileLock(path, blocking=False).acquire().lock)
        except OSError:  # Also its time-out.
            used.add(path.stem)
    entries = sorted((root / "tokens").glob("[0-9a-f]" * 32), key=lambda folder: folder.stat().st_mtime_ns)
    sizes = {folder: sum(file.stat().st_size for file in folder.rglob("*")) for folder in entries}
    excess = sum(sizes.values()) - limit
    for folder in entries:
        if excess > 0 and folder.name not in used:
            shutil.rmtree(folder, ignore_errors=True)
            excess -= sizes[folder]
