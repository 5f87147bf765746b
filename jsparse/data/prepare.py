"""From files of text, token lists or instructions to a prepared folder, once."""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import filelock

from jsparse.config.data import SourceConfig
from jsparse.data import token_cache, token_files
from jsparse.data.containers import READERS, suffix
from jsparse.data.encoder import DocumentEncoder
from jsparse.data.token_files import LOCK, Piece, TokenFile
from jsparse.data.tokenizers.loading import Tokenizer

Progress = Callable[[int], None]
"""Called now and then with the number of tokens written so far."""

READING = 2
"""Raise this when records come to be read otherwise, so that their cached tokens are made anew."""

_JSON_LINES = (".jsonl", ".ndjson", ".json")


def prepare(
    files: Sequence[Path],
    config: SourceConfig,
    tokenizer: Tokenizer,
    out: Path | None = None,
    progress: Progress | None = None,
) -> TokenFile:
    """The tokens of `files`, written to `out` or the cache unless they are there. A second process waits."""
    source, first_source = _source_hashes(files, config, tokenizer)
    encoder = functools.partial(DocumentEncoder, files, config, tokenizer)
    if out is None:
        return _cached(source, encoder, progress)
    if not token_files.is_prepared(out):
        _check_free(out)
    elif source != first_source and (old := _finished(out, first_source, replace=True)):
        if (new := prepare(files, config, tokenizer, progress=progress)).checksum == old.checksum:
            return replace(old, notes=new.notes)
        raise ValueError(
            f"`out` {out} holds these files as an earlier jsparse read them; delete it or give a new folder"
        )
    return _filled(out, source, encoder, progress, own=True)


def first_reading(files: Sequence[Path], config: SourceConfig, tokenizer: Tokenizer) -> TokenFile:
    """The tokens that the first release made of `files`. It read tables as text; its JSON Lines only the cache has."""
    folder = token_cache.entry(source := _source_hashes(files, config, tokenizer)[1])
    if any(suffix(path) in _JSON_LINES for path in files):
        return token_cache.leased(folder, lambda: token_files.open_folder(folder))
    return _cached(source, lambda: DocumentEncoder(files, config, tokenizer, as_text=True), None)


def _filled(
    folder: Path, source: str, encoder: Callable[[], DocumentEncoder], progress: Progress | None, *, own: bool
) -> TokenFile:
    """`folder`, written unless it holds `source` already. `own` is a folder of the user's, and not of the cache."""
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
            _write(folder, encoder(), source, progress)
        except BaseException:
            _clear(folder)
            raise
    return token_files.open_folder(folder)


def _cached(source: str, encoder: Callable[[], DocumentEncoder], progress: Progress | None) -> TokenFile:
    folder = token_cache.entry(source)
    return token_cache.leased(folder, lambda: _filled(folder, source, encoder, progress, own=False))


def _source_hashes(files: Sequence[Path], config: SourceConfig, tokenizer: Tokenizer) -> tuple[str, str]:
    """A hash of all that decides the tokens, and that of the first release, which knew only text and JSON Lines.

    Names and times are not part of them, so moved files are not read anew.
    """
    lines = [suffix(path) in _JSON_LINES for path in files]
    settings: list[object] = [token_files.VERSION, tokenizer.fingerprint, config.encoding, config.text_field]
    template = [tokenizer.chat_template or tokenizer.plain_template, tokenizer.named_tokens]
    digest = hashlib.sha256(json.dumps(settings + template * any(lines), sort_keys=True).encode())
    for path, is_lines in zip(files, lines, strict=True):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest() + bytes([is_lines]))
    first = digest.hexdigest()
    readers = [suffix(path) if suffix(path) in READERS else None for path in files]
    if any(readers) or config.parse_special_tokens or config.encoding:  # With an encoding, a binary file was text.
        choices = [config.renamed, config.parse_special_tokens, config.skip_bad_records]
        digest.update(json.dumps([READING, readers, template, choices], sort_keys=True).encode())
    return digest.hexdigest(), first


def _check_free(out: Path) -> None:
    """A folder with our lock in it is one that another process is filling, or was when it died."""
    names = {path.name for path in out.iterdir()} if out.is_dir() else set()
    if names and not names & {LOCK, token_files.MANIFEST}:
        raise ValueError(f"`out` {out} holds other files; give a new or empty folder")


def _finished(folder: Path, source: str, *, replace: bool) -> TokenFile | None:
    """What `folder` holds, if that is sound and made from `source`. Anything else is an error unless `replace`."""
    if not token_files.is_prepared(folder):
        return None
    with suppress(*[ValueError] if replace else []):
        if (found := token_files.open_folder(folder)).source == source:
            return found
        raise ValueError(f"`out` {folder} was prepared from other data or settings; delete it or give a new folder")
    return None


def _clear(folder: Path) -> None:
    for path in [*(folder / name for name in token_files.FILES), *filter(Path.is_file, folder.glob(".*.partial"))]:
        path.unlink(missing_ok=True)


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
