"""The names of the cache's copies of records that were given in memory, and what a message calls them."""

import os
import re
from pathlib import Path

COPIES = "records"
"""The folder in the cache for records that were given in memory."""

_COPY_NAME = re.compile(r"(?P<digest>[0-9a-f]{32})\.(?P<setting>\w+)\.jsonl")


def copy_name(digest: str, setting: str) -> str:
    """The name of the file for the records of the argument `setting`, whose hash is `digest`."""
    return f"{digest[:32]}.{setting}.jsonl"


def is_copy(path: Path) -> bool:
    """Whether `path` holds records that were given in memory."""
    return _as_copy(path) is not None


def label(path: str | os.PathLike[str], prefix: str = "") -> str:
    """What a message calls `path`: itself after `prefix`, or the argument whose records it holds."""
    return f"`{copy['setting']}`" if (copy := _as_copy(Path(path))) else f"{prefix}{path}"


def identity(path: Path) -> str:
    """Equal for two names of one file, and for the same records under two arguments."""
    return copy["digest"] if (copy := _as_copy(path)) else os.path.realpath(path)


def _as_copy(path: Path) -> re.Match[str] | None:
    return _COPY_NAME.fullmatch(path.name) if path.parent.name == COPIES else None
