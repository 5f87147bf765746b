"""The files and folders on this machine that a user's paths and globs name."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jsparse.data.in_memory import identity, is_copy
from jsparse.data.sources import hub_datasets

RUN_RECORD, RUN_METRICS, RUN_CHECKPOINTS, RUN_TOKENS = "jsparse_run.json", "metrics.jsonl", "checkpoints", "data_tokens"


def expand(patterns: Sequence[str | os.PathLike[str]], flag: str = "`data`") -> list[Path]:
    """Return the files and folders that `patterns` name. A path that exists is never taken for a glob.

    Addresses on the hub give none, and nor do records that were given in memory and whose copy is gone.
    """
    if not patterns:
        raise ValueError(f"{flag} is missing; give the files, folders or globs to read")
    paths: list[Path] = []
    for pattern in patterns:
        if hub_datasets.is_address(pattern):
            continue
        name = os.fspath(pattern) if os.path.lexists(pattern) else os.path.expanduser(pattern)  # noqa: PTH111
        matches = [name] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        matches = [match for match in matches if match == name or not _is_run_output(Path(match))]
        if not matches and not is_copy(Path(pattern)):
            raise ValueError(f"{flag} {pattern} does not exist and matches no file; check the path")
        paths += map(Path, matches)
    return distinct(paths)


def files_below(folder: Path) -> list[Path]:
    """Return the files below `folder` in order of name, without hidden ones."""
    return list(_walk(folder, set()))


def distinct(paths: Iterable[Path]) -> list[Path]:
    first: dict[str, Path] = {}
    for path in paths:
        first.setdefault(identity(path), path)
    return list(first.values())


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files below `folder`. The folders in `seen` are skipped, which ends a circle of links."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or _is_run_output(path):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _is_run_output(path: Path) -> bool:
    """Tell whether a run wrote `path`. A run that lies among its data must not read its own files when it resumes."""
    names = (RUN_METRICS, RUN_CHECKPOINTS, RUN_TOKENS)
    return any(place.name in names and place.with_name(RUN_RECORD).is_file() for place in (path, *path.parents))
