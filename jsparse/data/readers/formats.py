"""The kinds of file that hold records: their endings, and the reader of each."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any

from jsparse.data.readers import arrow_files, csv_files, json_files
from jsparse.data.records.columns import Columns
from jsparse.data.report import Report

Reader = Callable[[Path, str | None, Columns, Report], Iterator[tuple[str, Any]]]
"""Streams a file's records, given the user's `encoding`: each one's place for messages, and its JSON value.

In the place of a record that is malformed, while those after it may be sound, stands a `ValueError`.
"""

READERS: dict[str, Reader] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_files.read),
    **dict.fromkeys((".csv", ".tsv"), csv_files.read),
    ".parquet": arrow_files.read_parquet,
    **dict.fromkeys((".arrow", ".feather"), arrow_files.read_arrow),
}
"""By `suffix`. Any other file is plain text."""


def suffix(path: PurePath) -> str:
    """The ending that tells a file's kind: in lower case, and without `.gz`."""
    return PurePath(path.name.lower().removesuffix(".gz")).suffix


def inner_suffix(path: PurePath) -> str:
    """`suffix`, also behind a compression that cannot be read. Such a file is refused, and not passed over."""
    packed = path.suffix.lower() in (".zst", ".zstd", ".xz", ".bz2", ".zip", ".lz4")
    return suffix(path.with_suffix("") if packed else path)
