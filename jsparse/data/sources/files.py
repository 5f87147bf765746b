"""From the files, folders, globs and addresses that a user names to the files that are read, and their splits."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Literal

from jsparse.data import in_memory
from jsparse.data.readers import json_files
from jsparse.data.readers.formats import READERS, suffix
from jsparse.data.sources import hub_datasets, paths
from jsparse.data.sources.dataset_card import CARD, card_layout, read_subsets
from jsparse.data.sources.layout import TEXT_SUFFIXES, Layout, check_shards, find_layout, is_description, of_glob
from jsparse.data.tokens import token_files

Purpose = Literal["train", "train and validate", "validate", "read"]
"""What the files are for. It decides which splits of a data set are taken."""

_LISTED = 3


@dataclass
class Sources:
    """The files to read: `tokens` are prepared folders and `.bin` files, and `texts` are all others.

    `validation` holds the files of the data's own validation split, and `name` is what messages call the texts.
    """

    tokens: list[Path] = field(default_factory=list)
    texts: list[Path] = field(default_factory=list)
    validation: list[Path] = field(default_factory=list)
    name: str = ""
    notes: list[str] = field(default_factory=list)

    def without(self, validation: "Sources") -> "Sources":
        """Leave out the files that `validation` holds, unless that is all of them."""
        held_out = {in_memory.identity(path) for path in (*validation.tokens, *validation.texts)}
        files = [*self.tokens, *self.texts]
        shared = [path for path in files if in_memory.identity(path) in held_out]
        if not shared or shared == files:
            return self
        note = f"files of `val_data` left out of training: {len(shared):,}, such as {shared[0]}"
        dropped = set(shared)
        tokens, texts = ([path for path in found if path not in dropped] for found in (self.tokens, self.texts))
        return replace(self, tokens=tokens, texts=texts, notes=[*self.notes, note])


def find_sources(patterns: Sequence[str | os.PathLike[str]], purpose: Purpose, flag: str = "`data`") -> Sources:
    """Return the files of `patterns`, each once. A file that is named by itself is read, whatever its name says."""
    paths.expand(patterns, flag)  # A wrong path is named before anything is downloaded.
    finder = _Finder(purpose)
    for pattern in patterns:
        matches = paths.expand([pattern], flag)
        if not matches and in_memory.is_copy(Path(pattern)):
            raise ValueError(f"{in_memory.label(pattern)} was given in memory, and its tokens are gone; give it again")
        try:
            finder.add(pattern, matches)
        except ValueError as error:
            raise ValueError(f"{flag} {pattern}: {error}") from None
    found = finder.found
    found.tokens, found.texts = paths.distinct(found.tokens), paths.distinct(found.texts)
    named = set(found.texts)
    found.validation = [file for file in paths.distinct(found.validation) if file not in named]
    if not found.tokens and not found.texts:
        endings = ", ".join([*TEXT_SUFFIXES, *READERS])
        raise ValueError(f"{patterns[0]} holds no file that ends in {endings}; give `data` files or a glob")
    for file in (*found.texts, *found.validation):
        if not file.is_file():
            raise ValueError(f"{file} is a pipe, a device or a broken link; save the text in a file and give that")
    if passed := sorted(set(finder.passed) - named):
        found.notes.append(f"files passed over for their endings or names: {len(passed):,}, such as {passed[0]}")
    return found


class _Finder:
    """Gathers the files of one pattern after another. Its errors do not name the pattern."""

    def __init__(self, purpose: Purpose) -> None:
        self.purpose, self.found = purpose, Sources()
        self.passed: list[Path] = []

    def add(self, pattern: str | os.PathLike[str], matches: list[Path]) -> None:
        name = in_memory.label(pattern)
        if hub_datasets.is_address(pattern):
            dataset = hub_datasets.HubDataset(str(pattern))
            self._add_layout(name, dataset.layout(), dataset.fetch, always_tell=True)
            return
        self.found.tokens += [found for match in matches for found in token_sources(match)]
        parents = {parent for match in matches for parent in match.parents}  # ** matches a folder beside its files.
        matches = [match for match in matches if match not in parents and not token_sources(match)]
        if len(matches) == 1 and matches[0].is_dir():
            self._add_folder(name, matches[0])
        elif len(matches) == 1:
            self._add_layout(name, Layout([*matches], [], []), self._opened)
        elif matches:
            self._add_layout(name, of_glob(matches), self._opened)

    def _opened(self, matches: Sequence[PurePath]) -> list[Path]:
        """Return the files among a glob's `matches`, and the data in its folders."""
        files = []
        for match in map(Path, matches):
            inner = _Finder("read" if self.purpose == "read" else "train")
            if match.is_dir():
                inner._add_folder(str(match), match)
                self.found.notes += inner.found.notes
                self.passed += inner.passed
            files += inner.found.texts if match.is_dir() else [match]
        return files

    def _add_folder(self, name: str, folder: Path) -> None:
        files = [file.relative_to(folder) for file in paths.files_below(folder)]
        subsets = read_subsets(folder / CARD) if (folder / CARD).is_file() else []
        layout = card_layout(subsets, files) if subsets else None
        layout = layout or find_layout(_without_settings(folder, files), lambda file: _size(folder / file))
        check_shards(layout.train)
        placed = {file for split in layout for file in split}
        self.passed += [folder / file for file in files if file not in placed and not is_description(file)]
        self._add_layout(name, layout, lambda chosen: [folder / file for file in chosen])

    def _add_layout(
        self, name: str, layout: Layout, fetch: Callable[[Sequence[PurePath]], list[Path]], *, always_tell: bool = False
    ) -> None:
        train, validation, test = layout
        if self.purpose == "validate":
            taken = validation or test or train
        elif self.purpose == "read":
            taken = train or test or validation
        elif train or not (validation or test):
            taken = train
        else:
            raise ValueError(
                f"it has no training split, only {_listed([*validation, *test])}; to train on such a file, name it"
            )
        validates = validation if self.purpose == "train and validate" else []
        self.found.texts += fetch(taken)
        self.found.validation += fetch(validates)
        self.found.name = self.found.name or name
        if always_tell or validation or test:
            unused = [split for split in layout if split is not taken and split is not validates]
            uses = {"read": taken, "held out for validation": validates, "left out": [f for s in unused for f in s]}
            told = "; ".join(f"{use}: {_listed(files)}" for use, files in uses.items() if files)
            self.found.notes.append(f"files of {name} that are {told}")


def _without_settings(folder: Path, files: Sequence[PurePath]) -> list[PurePath]:
    """Leave out the models among `files`, and JSON files that hold no records if others do."""
    models = {file.parent for file in files if file.suffix == ".safetensors"} - {PurePath()}
    files = [file for file in files if file.parent not in models and not file.name.startswith("jsparse_")]
    rest = [file for file in files if suffix(file) != ".json" or json_files.may_hold_records(folder / file)]
    has_data = any(suffix(file) in (*READERS, *TEXT_SUFFIXES) and not is_description(file) for file in rest)
    return rest if has_data else list(files)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


def _listed(files: Sequence[PurePath]) -> str:
    names = ", ".join(map(str, files[:_LISTED]))
    return f"{names} and {len(files) - _LISTED:,} more" if len(files) > _LISTED else names


def token_sources(path: Path) -> list[Path]:
    """Return `path` if it is a prepared folder or a `.bin` file, or the pair in one of nanoGPT's data folders."""
    if token_files.is_prepared(path):
        return [path]
    if (path / token_files.LOCK).exists():
        raise ValueError(f"{path} is unfinished, as its jsparse prepare was stopped or is running; prepare it again")
    candidates = [path / "train.bin", path / "val.bin"] if (path / "train.bin").is_file() else [path]
    return [file for file in candidates if file.suffix.lower() == ".bin" and file.is_file()]
