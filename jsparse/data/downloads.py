"""The few files that jsparse fetches: where it looks for them, and how it gives up when offline."""

import hashlib
import http.client
import os
import sys
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jsparse.atomic import atomic_write
from jsparse.offline import is_offline

TIMEOUT_SECONDS = 5.0


class Unavailable(ValueError):
    """A file is not on this machine and could not be downloaded."""


def cache_folder() -> Path:
    """Return `$JSPARSE_CACHE_DIR`, else `jsparse` in the user's cache folder."""
    if chosen := os.environ.get("JSPARSE_CACHE_DIR"):
        return Path(chosen).expanduser()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or usual).expanduser() / "jsparse"


def private_folder(name: str) -> Path:
    """Return a folder in the cache that no other user can enter, for what is made from a user's data."""
    folder = cache_folder().absolute() / name
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    mode = folder.stat().st_mode
    if mode & 0o077:
        with suppress(OSError):  # It may be another user's, which this one only reads.
            folder.chmod(mode & 0o700)
    return folder


def local_copy(name: str) -> Path | None:
    """Return the file `name` in `$JSPARSE_DATA_DIR`, if it is there."""
    chosen = os.environ.get("JSPARSE_DATA_DIR")
    if not chosen:
        return None
    folder = Path(chosen).expanduser()
    if not folder.is_dir():
        raise ValueError(f"JSPARSE_DATA_DIR is {chosen}, which is not a folder; correct it or unset it")
    return folder / name if (folder / name).is_file() else None


def check_online() -> None:
    if is_offline():
        raise Unavailable("JSPARSE_OFFLINE is set")


def fetch(name: str, sha256: str, urls: Sequence[str]) -> bytes:
    """Return the file `name` from the cache, else from the first of `urls` that gives the right checksum."""
    cached = cache_folder() / name
    with suppress(OSError):
        content = cached.read_bytes()
        if hashlib.sha256(content).hexdigest() == sha256:
            return content
    check_online()
    reasons = []
    for url in urls:
        try:
            # Without a network, huggingface_hub would retry for minutes, and tiktoken has no time-out at all.
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                content = response.read()
        except (OSError, http.client.HTTPException, ValueError) as error:  # The last is for a malformed address.
            if isinstance(error, urllib.error.HTTPError):
                error.close()
            reasons.append(f"{url}: {error}")
            continue
        if hashlib.sha256(content).hexdigest() == sha256:
            with suppress(OSError), atomic_write(cached) as file:  # A read-only cache only costs another download.
                file.write(content)
            return content
        reasons.append(f"{url}: the download has the wrong checksum")
    raise Unavailable("; ".join(reasons))
