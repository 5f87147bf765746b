"""The cache of prepared tokens: its size limit, and the leases that keep an entry while it is in use."""

import os
import shutil
import uuid
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock

from jsparse.data.downloads import cache_folder, private_folder
from jsparse.data.tokens.token_files import TokenFile

DEFAULT_GIB = 50

_LEASES, _LOCK = "token_leases", "tokens.lock"


def entry(source: str) -> Path:
    """The folder for the tokens with this hash."""
    return cache_folder() / "tokens" / source[:32]


def leased(folder: Path, fill: Callable[[], TokenFile]) -> TokenFile:
    """`fill()`, whose `folder` is not evicted while any view of its tokens lives. Others go if the cache is too large.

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
        _end(lease)
        raise
    weakref.finalize(file.tokens, _end, lease)
    with suppress(OSError), filelock.FileLock(root / _LOCK):
        os.utime(folder)
        _evict(root, limit)
    return file


def _limit() -> float:
    given = os.environ.get("JSPARSE_TOKEN_CACHE_GIB") or DEFAULT_GIB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 2**30
    raise ValueError(f"JSPARSE_TOKEN_CACHE_GIB is {given!r}; set it to a number of GiB, or to inf")


def _end(lease: filelock.BaseFileLock) -> None:
    lease.release()
    with suppress(OSError):
        Path(lease.lock_file).unlink()


def _evict(root: Path, limit: float) -> None:
    """Remove the entries that were used longest ago."""
    used = set()
    for path in list((root / _LEASES).iterdir()):
        try:
            _end(filelock.FileLock(path, blocking=False).acquire().lock)
        except OSError:  # Also its time-out.
            used.add(path.stem)
    entries = sorted((root / "tokens").glob("[0-9a-f]" * 32), key=lambda folder: folder.stat().st_mtime_ns)
    sizes = {folder: sum(file.stat().st_size for file in folder.rglob("*")) for folder in entries}
    excess = sum(sizes.values()) - limit
    for folder in entries:
        if excess > 0 and folder.name not in used:
            shutil.rmtree(folder, ignore_errors=True)
            excess -= sizes[folder]
