"""From the files, folders and globs that a user names to the files that are read."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jsparse.data.containers import CONTAINERS, Container
from jsparse.data.copies import identity, is_copy, label

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")
RUN_RECORD, RUN_METRICS, RUN_CHECKPOINTS = "jsparse_run.json", "metrics.jsonl", "checkpoints"


def suffix(path: Path) -> str:
    """The ending that tells a file's kind: in lower case, and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def container_of(path: Path) -> Container | None:
    """How the file holds its records; `None` for plain text."""
    return CONTAINERS.get(suffix(path))


def expand(patterns: Sequence[str | os.PathLike[str]], flag: str = "`data`") -> list[Path]:
    """The files and folders that `patterns` name. A path that exists is never taken for a glob."""
    if not patterns:
        raise ValueError(f"{flag} is missing; give the files, folders or globs to read")
    paths: list[Path] = []
    for pattern in patterns:
        name = os.fspath(pattern) if os.path.lexists(pattern) else os.path.expanduser(pattern)  # noqa: PTH111
        matches = [name] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        matches = [match for match in matches if match == name or not _is_run_output(Path(match))]
        if not matches and is_copy(Path(pattern)):
            raise ValueError(f"{label(pattern)} was given in memory, and its copy has left the cache; give it again")
        if not matches:
            raise ValueError(f"{flag} {pattern} does not exist and matches no file; check the path")
        paths += map(Path, matches)
    return _distinct(paths)


def text_files(paths: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Each file once, with folders searched for the usual endings; and notes on what they hold besides."""
    files: list[Path] = []
    passed: list[Path] = []
    endings = (*TEXT_SUFFIXES, *(ending for ending, container in CONTAINERS.items() if container.in_folders))
    for path in paths:
        for file in _walk(path, set()) if path.is_dir() else [path]:
            (files if file == path or suffix(file) in endings else passed).append(file)
    if not files:
        raise ValueError(f"{paths[0]} holds no file that ends in {', '.join(endings)}; give `data` files or a glob")
    for file in files:
        if not file.is_file():
            raise ValueError(f"{file} is a pipe, a device or a broken link; save the text in a file and give that")
    others = sorted(set(passed) - set(files))
    notes = [f"files passed over for their endings: {len(others):,}, such as {others[0]}"] if others else []
    return _distinct(files), notes


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files below `folder` in order of name, without hidden ones. `seen` ends a circle of links."""
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or _is_run_output(path):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _walk(path, seen)


def _is_run_output(path: Path) -> bool:
    """A run whose folder lies among its data must not find its own files there when it resumes."""
    places = (path, *path.parents)
    return any(p.name in (RUN_METRICS, RUN_CHECKPOINTS) and p.with_name(RUN_RECORD).is_file() for p in places)


def _distinct(paths: Iterable[Path]) -> list[Path]:
    first: dict[str, Path] = {}
    for path in paths:
        first.setdefault(identity(path), path)
    return list(first.values())
