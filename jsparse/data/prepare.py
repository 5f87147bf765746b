"""From files of text, token lists or instructions to a prepared folder, once."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import filelock

from jsparse.config.data import SourceConfig
from jsparse.data import paths, token_files
from jsparse.data.containers import PLAIN_TEXT_TAG
from jsparse.data.documents import DocumentReader
from jsparse.data.downloads import cache_folder
from jsparse.data.encoder import DocumentEncoder
from jsparse.data.token_files import Piece, TokenFile
from jsparse.data.tokenizers.loading import Tokenizer

Progress = Callable[[int], None]
"""Called now and then with the number of tokens written so far."""

LOCK = ".jsparse.lock"


def prepare(
    files: Sequence[Path],
    config: SourceConfig,
    tokenizer: Tokenizer,
    out: Path | None = None,
    progress: Progress | None = None,
) -> TokenFile:
    """The tokens of `files`, written to `out` or the cache unless they are there. A second process waits."""
    source = _source_hash(files, config, tokenizer)
    folder = out or cache_folder() / "tokens" / source[:32]
    if out and not token_files.is_prepared(out):
        _check_free(out)
    if ready := _finished(folder, source, replace=not out):
        return ready
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        mend = "choose another `out`" if out else "set JSPARSE_CACHE_DIR to a folder that you can write to"
        raise ValueError(f"cannot make {folder} ({error.strerror}); {mend}") from None
    with filelock.FileLock(folder / LOCK):
        if ready := _finished(folder, source, replace=not out):
            return ready
        _clear(folder)
        try:
            _write(folder, files, config, tokenizer, source, progress)
        except BaseException:
            _clear(folder)
            raise
    return token_files.open_folder(folder)


def _source_hash(files: Sequence[Path], config: SourceConfig, tokenizer: Tokenizer) -> str:
    """A hash of all that decides the tokens. Names and times are not part of it, so moved files are not read anew."""
    settings: list[object] = [token_files.VERSION, tokenizer.fingerprint, config.encoding, config.text_field]
    if any(map(paths.container_of, files)):
        settings += [tokenizer.chat_template or tokenizer.plain_template, tokenizer.named_tokens]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for path in files:
        tag = container.tag if (container := paths.container_of(path)) else PLAIN_TEXT_TAG
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest() + tag)
    return digest.hexdigest()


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
    for path in [*(folder / name for name in token_files.FILES), *folder.glob(".*.partial")]:
        path.unlink(missing_ok=True)


def _write(
    folder: Path,
    files: Sequence[Path],
    config: SourceConfig,
    tokenizer: Tokenizer,
    source: str,
    progress: Progress | None,
) -> None:
    encoder = DocumentEncoder(DocumentReader(files, config.encoding, config.text_field), tokenizer)

    def counted() -> Iterator[Piece]:
        count = 0
        for piece in encoder:
            yield piece
            before, count = count, count + len(piece.ids)
            if progress and before >> 16 != count >> 16:
                progress(count)

    token_files.write_folder(folder, counted(), tokenizer, kind=encoder.kind, source=source, findings=encoder.findings)
