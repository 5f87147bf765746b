"""The few files that jsparse fetches: where it looks for them, and how it gives up when offline."""

import hashlib
import http.client
import os
import sys
import threading
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from jsparse.atomic import atomic_write
from jsparse.offline import is_offline

CONNECT_SECONDS = 3.0
STALL_SECONDS = 10.0


class Unavailable(ValueError):
    """A file is not on this machine and could not be downloaded."""


def cache_folder() -> Path:
    """`$JSPARSE_CACHE_DIR`, else `jsparse` in the user's cache folder."""
    if chosen := os.environ.get("JSPARSE_CACHE_DIR"):
        return Path(chosen).expanduser()
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or usual).expanduser() / "jsparse"


def local_copy(name: str) -> Path | None:
    """The file `name` in `$JSPARSE_DATA_DIR`, if it is there."""
    if not (chosen := os.environ.get("JSPARSE_DATA_DIR")):
        return None
    folder = Path(chosen).expanduser()
    if not folder.is_dir():
        raise ValueError(f"JSPARSE_DATA_DIR is {chosen}, which is not a folder; correct it or unset it")
    return folder / name if (folder / name).is_file() else None


def fetch(name: str, sha256: str, sources: Sequence[Callable[[], bytes]]) -> bytes:
    """The file `name` from the cache, else from the first of `sources` that gives the right checksum."""
    cached = cache_folder() / name
    with suppress(OSError):
        if hashlib.sha256(content := cached.read_bytes()).hexdigest() == sha256:
            return content
    reasons = []
    for source in sources:
        try:
            content = source()
        except Unavailable as error:
            reasons.append(str(error))
            continue
        if hashlib.sha256(content).hexdigest() == sha256:
            with suppress(OSError), atomic_write(cached) as file:  # A read-only cache only costs another download.
                file.write(content)
            return content
        reasons.append("the download has the wrong checksum")
    raise Unavailable("; ".join(dict.fromkeys(reasons)))


def download(url: str) -> bytes:
    """The content at `url`. With `$JSPARSE_OFFLINE` set, nothing is tried."""
    if is_offline():
        raise Unavailable("JSPARSE_OFFLINE is set")
    answer: Future[http.client.HTTPResponse] = Future()

    def connect() -> None:
        try:
            answer.set_result(urllib.request.urlopen(url, timeout=STALL_SECONDS))
        except Exception as error:
            answer.set_exception(error)

    # A socket's time-out does not cover the name look-up, and starts anew for each address of a host.
    threading.Thread(target=connect, name="jsparse-download", daemon=True).start()
    try:
        with answer.result(CONNECT_SECONDS) as response:
            return response.read()
    except (OSError, http.client.HTTPException, ValueError) as error:  # The last is for a malformed address.
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise Unavailable(f"{url}: {str(error) or 'no answer'}") from error
