"""Copies of records that were given in memory: where they lie, how long, and what a message calls them.

A copy and its tokens lie in a folder of this process's own, which no other user can enter. They are removed once they
have been read, or else when the process ends. What a killed process left, the next one removes.
"""

import atexit
import contextlib
import functools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from jsparse.atomic import workspace
from jsparse.data.downloads import cache_folder, private_folder

COPY_THREADS = "records"
"""The folder in the cache for records that were given in memory."""

_COPY_NAME = re.compile(r"(?P<digest>[0-9a-f]{32})\.(?P<setting>\w*data)\.(jsonl|tokens)")


def copy_name(digest: str, setting: str) -> str:
    """The name of the file for the records of the argument `setting`, whose hash is `digest`."""
    return f"{digest[:32]}.{setting}.jsonl"


def tokens_name(copy: str | Path) -> str:
    """The name of the folder for the tokens of a copy."""
    return Path(copy).with_suffix(".tokens").name


def own_folder() -> Path:
    """The folder for this process's copies."""
    folder = _own_folder(cache_folder().absolute())
    if not folder.is_dir():  # The cache may be deleted at any time.
        _own_folder.cache_clear()
    return _own_folder(cache_folder().absolute())


@contextlib.contextmanager
def removed_afterwards(paths: Iterable[str]) -> Iterator[None]:
    """When the block ends, remove this process's copies among `paths` with their tokens, which stay mapped."""
    try:
        yield
    finally:
        for copy in filter(is_copy, map(Path, paths)):
            with contextlib.suppress(OSError):
                (own_folder() / copy.name).unlink(missing_ok=True)
                shutil.rmtree(own_folder() / tokens_name(copy))


def is_copy(path: Path) -> bool:
    """Whether `path` holds records that were given in memory, or their tokens."""
    return _COPY_NAME.fullmatch(path.name) is not None


def label(path: str | os.PathLike[str], prefix: str = "") -> str:
    """What a message calls `path`: itself after `prefix`, or the argument whose records it holds."""
    return f"`{copy['setting']}`" if (copy := _COPY_NAME.fullmatch(Path(path).name)) else f"{prefix}{path}"


def identity(path: Path) -> str:
    """Equal for two names of one file, and for the same records under two arguments."""
    return copy["digest"] if (copy := _COPY_NAME.fullmatch(path.name)) else os.path.realpath(path)


@functools.cache
def _own_folder(cache: Path) -> Path:
    stack = contextlib.ExitStack()
    folder = stack.enter_context(workspace(private_folder(COPY_THREADS) / "copies"))
    atexit.register(stack.close)
    return folder
