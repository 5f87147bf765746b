"""Writing a file or a folder so that a reader sees all of it or none of it.

The writer works in a hidden folder beside the target, under a lock. What a killed writer left, the next one removes.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

_HIDDEN = "." + "[0-9a-f]" * 32


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a binary file that takes the place of `path` when the block ends. After an error `path` is as it was.

    Missing folders are made, and a symbolic link is written through.
    """
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device; give the name of a file to write")
    with workspace(path) as folder:
        partial = folder / "new"
        with partial.open("wb") as file:
            yield file
        with partial.open("rb+") as written:  # The caller may have closed its file.
            os.fsync(written.fileno())
        partial.replace(target)


def write_json(path: Path, content: object, *, sort_keys: bool = False) -> None:
    """Write indented JSON atomically."""
    with atomic_write(path) as file:
        file.write(json.dumps(content, indent=2, sort_keys=sort_keys).encode() + b"\n")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path`, and of all that is in it, when the block ends."""
    target = path.resolve()
    with workspace(path) as folder:
        partial = folder / "new"
        partial.mkdir()
        yield partial
        old = folder.with_suffix(".old")  # It lies outside the workspace while it is the only copy.
        try:
            if target.exists():  # Only an empty folder can be renamed over.
                target.rename(old)
            partial.rename(target)
        finally:
            if old.exists():
                old.rename(folder / "old" if target.exists() else target)


@contextmanager
def workspace(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden folder beside `path`, which is removed when the block ends. Errors in it name `path`."""
    parent, name = Path(path).resolve().parent, f".{uuid.uuid4().hex}"
    parent.mkdir(parents=True, exist_ok=True)
    for stale in {left.stem for ending in ("partial", "lock") for left in parent.glob(f"{_HIDDEN}.{ending}")}:
        with suppress(OSError), _locked(parent / stale, 0):  # A live writer's lock times out.
            pass
    try:
        with _locked(parent / name, 60) as folder:
            folder.mkdir()
            yield folder
    except OSError as error:
        if error.errno and name in str(error.filename or name):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


@contextmanager
def _locked(stem: Path, wait: float) -> Iterator[Path]:
    """Lock a workspace, and remove it at the end. The lock is the operating system's, so a kill frees it."""
    partial, lock = (stem.with_name(f"{stem.name}.{ending}") for ending in ("partial", "lock"))
    with filelock.FileLock(lock, timeout=wait):
        try:
            yield partial
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            for file in (partial, lock):
                with suppress(OSError):
                    file.unlink()
