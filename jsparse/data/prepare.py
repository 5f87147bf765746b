"""From files of text or token lists to a prepared folder, once."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import filelock
import numpy as np

from jsparse.data import token_files
from jsparse.data.config import SourceConfig
from jsparse.data.documents import Document, DocumentReader, holds_records
from jsparse.data.downloads import cache_folder
from jsparse.data.streaming import encode_pieces
from jsparse.data.token_files import TokenFile
from jsparse.data.tokenizers import Tokenizer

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
        mend = "choose another --out" if out else "set JSPARSE_CACHE_DIR to a folder that you can write to"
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
    digest = hashlib.sha256(
        json.dumps([token_files.VERSION, tokenizer.fingerprint, config.encoding, config.text_field]).encode()
    )
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest() + bytes([holds_records(path)]))
    return digest.hexdigest()


def _check_free(out: Path) -> None:
    """A folder with our lock in it is one that another process is filling, or was when it died."""
    names = {path.name for path in out.iterdir()} if out.is_dir() else set()
    if names and not names & {LOCK, token_files.MANIFEST}:
        raise ValueError(f"--out {out} holds other files; give a new or empty folder")


def _finished(folder: Path, source: str, *, replace: bool) -> TokenFile | None:
    """What `folder` holds, if that is sound and made from `source`. Anything else is an error unless `replace`."""
    if not token_files.is_prepared(folder):
        return None
    with suppress(*[ValueError] if replace else []):
        if (found := token_files.open_folder(folder)).source == source:
            return found
        raise ValueError(f"--out {folder} was prepared from other data or settings; delete it or give a new folder")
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
    reader = DocumentReader(files, config.encoding, config.text_field)
    documents = iter(reader)
    if (first := next(documents, None)) is None:
        others = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        raise ValueError(f"there is no text in {files[0]}{others}; give --data a file that is not empty")
    notes: list[str] = []

    def arrays() -> Iterator[np.ndarray]:
        count = 0
        for array in _encode(itertools.chain([first], documents), first, tokenizer):
            yield array
            before, count = count, count + len(array)
            if progress and before >> 16 != count >> 16:
                progress(count)
        if tokenizer.end_of_text is None:
            notes.append("the tokenizer has no end-of-text token, so nothing marks where a document ends")
        if reader.blank:
            notes.append(f"empty files and records skipped: {reader.blank:,}")

    samples = isinstance(first.content, list)
    token_files.write_folder(folder, arrays(), tokenizer, samples=samples, source=source, notes=notes)


def _encode(documents: Iterable[Document], first: Document, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """One array for each token list; for a text, its tokens in pieces and then the end-of-text token."""
    for document in documents:
        if isinstance(document.content, list) != isinstance(first.content, list):
            raise ValueError(
                f"{first.place} and {document.place} mix text with token lists; prepare each kind by itself"
            )
        if isinstance(document.content, list):
            yield np.array([token if 0 <= token < 2**31 else -1 for token in document.content], np.int32)
        else:
            yield from encode_pieces(tokenizer, document.content)
            yield tokenizer.separator
