"""From the files, folders and globs that a user names to the files that are read."""

import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jsparse.data import hub_datasets
from jsparse.data.containers import READERS, suffix
from jsparse.data.copies import identity, is_copy, label
from jsparse.data.dataset_layout import is_description, training_files

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson")
RUN_RECORD, RUN_METRICS, RUN_CHECKPOINTS = "jsparse_run.json", "metrics.jsonl", "checkpoints"


def expand(patterns: Sequence[str | os.PathLike[str]], flag: str = "`data`") -> list[Path]:
    """The files and folders that `patterns` name. A path that exists is never taken for a glob."""
    if not patterns:
        raise ValueError(f"{flag} is missing; give the files, folders or globs to read")
    paths: list[Path] = []
    for pattern in patterns:
        if hub_datasets.is_address(pattern):
            try:
                paths += hub_datasets.download(str(pattern))
            except ValueError as error:
                raise ValueError(f"{flag} {pattern}: {error}") from None
            continue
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
    for path in paths:
        found = list(_walk(path, set())) if path.is_dir() else [path]
        taken, left = _search(path, found) if path.is_dir() else (found, [])
        files += taken
        passed += left
    if not files:
        endings = ", ".join(dict.fromkeys([*TEXT_SUFFIXES, *READERS]))
        raise ValueError(f"{paths[0]} holds no file that ends in {endings}; give `data` files or a glob")
    for file in files:
        if not file.is_file():
            raise ValueError(f"{file} is a pipe, a device or a broken link; save the text in a file and give that")
    others = sorted(set(passed) - set(files))
    kinds = set(map(suffix, files))
    groups = {
        "for their endings": [file for file in others if suffix(file) not in kinds],
        "as they are not of the split 'train'": [file for file in others if suffix(file) in kinds],
    }
    notes = [f"files passed over {why}: {len(left):,}, such as {left[0]}" for why, left in groups.items() if left]
    return _distinct(files), notes


def _search(folder: Path, found: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """What to read of a folder's files, and what is passed over. Beside texts, a table is seldom more than a list."""
    texts = [file for file in found if suffix(file) in TEXT_SUFFIXES]
    if all(map(is_description, texts)) and (tables := training_files([file.relative_to(folder) for file in found])):
        texts, found = [folder / table for table in tables], [file for file in found if not is_description(file)]
    return texts, list(set(found) - set(texts))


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
