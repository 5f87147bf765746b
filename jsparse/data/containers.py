"""The kinds of file that hold records: their endings, and the reader of each."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jsparse.data import json_lines


class Container(NamedTuple):
    read: Callable[[Path, str | None], Iterator[tuple[str, Any]]]
    """Streams a file's records, given the user's `encoding`: each one's place for messages, and its JSON value."""
    tag: bytes
    """Tells the readers apart in the hash of cached tokens. Change it when a reader's results change."""
    in_folders: bool = True
    """Whether the search of a folder takes such files. Otherwise they must be named."""


PLAIN_TEXT_TAG = b"\0"
_JSON_LINES = Container(json_lines.read, b"\1")

CONTAINERS = {
    ".jsonl": _JSON_LINES,
    ".ndjson": _JSON_LINES,
    ".json": _JSON_LINES._replace(in_folders=False),  # Much that is no data has this ending too.
}
"""By ending, in lower case and without `.gz`. Any other file is plain text."""
