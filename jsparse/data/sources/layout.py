"""Which files of a folder or of a data set on the hub hold records, and of which split."""

import collections
import os
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Literal, NamedTuple

from jsparse.data.readers.formats import READERS, inner_suffix, suffix

Split = Literal["train", "validation", "test"]

_SPLIT_WORDS: dict[Split, re.Pattern[str]] = {
    "train": re.compile("train(ing)?(set|data)?"),
    "test": re.compile("test(ing)?(set|data)?"),
    "validation": re.compile("(val|valid|validation|dev|eval|evaluation|holdout|heldout)(set|data)?"),
}
_BEFORE_CAPITAL_SPLIT = re.compile("(?<=[a-z])(?=(Train(ing)?|Test(ing)?|Val(id(ation)?)?)(?![a-z]))")
_FILLERS = {"data", "dataset", "set", "split", "of", "part", "shard"}
# With one of these in its name, a training file is one version of the data, and not a part of it.
_VERSIONS = {"full", "all", "sample", "small", "mini", "tiny", "subset", "sft", "gen", "prefs", "raw", "clean"}
SHARD = re.compile(r"(?P<name>.*)-(?P<number>\d+)-of-(?P<total>\d+).*")

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")

_LINES = (".jsonl", ".ndjson")
_FOLDER_OF_A_FORMAT = re.compile(rf"(?i)data|default|raw|original|train|.*({'|'.join(end[1:] for end in READERS)}).*")
_OF_DATASETS = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow|\..*", re.IGNORECASE)
_ABOUT_NAMES = "readme|licen[cs]e|copying|notice|citation|changelog|requirements|authors"
_ABOUT = re.compile(rf"({_ABOUT_NAMES})\b.*", re.IGNORECASE)
_LIST = re.compile(
    r"(?i)(.*[_.-])?(metadata|manifest|config|stats|statistics)|meta|index|list|catalog|info|settings|sample_submission"
    f"|{_ABOUT_NAMES}"
)


class Layout(NamedTuple):
    """The files of each split."""

    train: list[PurePath]
    validation: list[PurePath]
    test: list[PurePath]


def by_split(files: Sequence[PurePath]) -> Layout:
    """Sort `files`, relative to their data set, into splits. Those that name none train, unless others say so."""
    splits = _splits(files)
    named = ("train", "validation", "test", None)
    train, validation, test, unnamed = ([file for file in files if splits[file] == split] for split in named)
    if not train:
        return Layout(unnamed, validation, test)
    _check_one_version(train)
    formats, folders = set(map(inner_suffix, train)), {file.parent for file in train}
    tables = READERS.keys() - {".json"}  # Beside another format, a JSON file is more likely to hold settings.
    alike = {file for file in unnamed if inner_suffix(file) in formats | (tables if file.parent in folders else set())}
    if alike and (validation or test):
        raise ValueError(
            f"it has the splits {train[0]} and {[*test, *validation][0]}, and {min(alike)} beside them, which may be "
            "more data or the whole that they were cut from; name the files to train on, and give `val_data` its own"
        )
    return Layout([file for file in files if splits[file] == "train" or file in alike], validation, test)


def of_glob(files: Sequence[PurePath]) -> Layout:
    """Sort the matches of a glob. It asks for all of them, so only held-out splits beside other files are set apart."""
    parent = PurePath(os.path.commonpath([file.parent for file in files]))
    relative = {file.relative_to(parent): file for file in files}
    splits = _splits(list(relative))
    validation, test = (
        [relative[file] for file in relative if splits[file] == split] for split in ("validation", "test")
    )
    train = [relative[file] for file in relative if splits[file] in ("train", None)]
    return Layout(train, validation, test) if train else Layout(list(files), [], [])


def split_named(name: str) -> Split | None:
    """Return the split whose word is in the name of a file, a folder or a split."""
    found = words(name)
    return next((split for split, word in _SPLIT_WORDS.items() if any(map(word.fullmatch, found))), None)


def words(name: str) -> list[str]:
    return re.findall("[a-z]+", _BEFORE_CAPITAL_SPLIT.sub(" ", name).lower())


def stem(file: PurePath) -> str:
    """Return the name of a file without the endings of its format and its compression."""
    ending = inner_suffix(file)
    return file.name[: file.name.lower().rindex(ending)] if ending else file.name


def _exact_split(file: PurePath) -> Split | None:
    """Return the split after which the file, or a folder above it, is named without any other word."""
    for name in _names(file):
        shard = SHARD.fullmatch(name)
        split = split_named(name)
        if split and len(set(words(shard["name"] if shard else name)) - _FILLERS) == 1:
            return split
    return None


def _any_split(file: PurePath) -> Split | None:
    return _exact_split(file) or next(filter(None, map(split_named, _names(file))), None)


def _names(file: PurePath) -> list[str]:
    return [stem(file), *reversed(file.parent.parts)]


def _splits(files: Sequence[PurePath]) -> dict[PurePath, Split | None]:
    splits = _splits_of_records([file for file in files if inner_suffix(file) in READERS])
    return splits | _splits_of_texts([file for file in files if inner_suffix(file) not in READERS])


def _splits_of_records(files: Sequence[PurePath]) -> dict[PurePath, Split | None]:
    splits = {file: _any_split(file) for file in files}
    if "train" in splits.values() or None not in splits.values():
        return splits
    usual = _FILLERS.union(*(words(stem(file)) for file in files if splits[file] is None))
    for file in files:
        if splits[file] and not _exact_split(file) and len(set(words(stem(file))) - usual) > 1:
            raise ValueError(f"its {file} may or may not be a {splits[file]} split; name the files to train on")
    return splits


def _splits_of_texts(files: Sequence[PurePath]) -> dict[PurePath, Split | None]:
    # A word in the title of a text seldom names a split, so it counts only where the files leave no doubt.
    splits = {file: _any_split(file) for file in files}
    titles = {file: tuple(word for word in words(stem(file)) if not split_named(word)) for file in files}
    trained = {titles[file] for file in files if splits[file] == "train"}
    if None not in splits.values() and len(set(splits.values())) > 1 and trained == set(titles.values()):
        return splits  # As in wiki.train.txt beside wiki.test.txt.
    plain = [file for file in files if inner_suffix(file) == ".txt" and titles[file]]
    if any(splits[file] in ("validation", "test") and titles[file] in trained for file in plain):
        return splits  # Such a pair leaves no doubt, whatever lies beside it.
    splits = {file: _exact_split(file) for file in files}
    if "train" in splits.values():
        held_out = "test" in splits.values() or "validation" in splits.values()
        return splits if held_out or None not in splits.values() else dict.fromkeys(files)
    return {file: splits[file] if len(file.parts) == 1 and inner_suffix(file) == ".txt" else None for file in files}


def _check_one_version(train: Sequence[PurePath]) -> None:
    versions = set()
    for file in train:
        name = next(name for name in _names(file) if split_named(name) == "train")
        shard = SHARD.fullmatch(name)
        versions.add(shard["name"] if shard else "_".join(word for word in words(name) if word not in _FILLERS))
    are_shards = all(SHARD.fullmatch(stem(file)) for file in train)
    differing = {frozenset(_VERSIONS.intersection(words(version))) for version in versions}
    if len(versions) > 1 and (are_shards or len(differing) > 1):
        raise ValueError(
            f"it has several training splits, {', '.join(sorted(versions)[:10])}; name the files of those that you "
            f"want, as with the glob **/*{min(versions)}*"
        )


def is_description(file: PurePath) -> bool:
    """Tell whether `file` only lies beside the records, as a README does."""
    is_about = inner_suffix(file) not in READERS and _ABOUT.fullmatch(file.name.replace("_", "-"))
    return bool(is_about or _OF_DATASETS.fullmatch(file.name))


def find_layout(files: Sequence[PurePath], size: Callable[[PurePath], int] | None = None) -> Layout:
    """Pick the data among `files`, relative to their data set, and sort it into splits. `size` gives a file's bytes."""
    known = [file for file in files if inner_suffix(file) in READERS or suffix(file) in TEXT_SUFFIXES]
    known = [file for file in known if not _OF_DATASETS.fullmatch(file.name)]
    data = [file for file in known if not is_description(file)]
    data = [file for file in data if not (_is_table(file) and _LIST.fullmatch(stem(file)))] or data
    layout = by_split(data)
    if not (layout.validation or layout.test or any(inner_suffix(file) in READERS for file in layout.train)):
        return Layout([file for file in known if suffix(file) in TEXT_SUFFIXES], [], [])  # A README is a text too.
    return Layout(*(_one_format(split, size) for split in layout))


def check_shards(files: Sequence[PurePath]) -> None:
    """Refuse a part of the files whose names say how many there are, as train-00000-of-00008 does."""
    numbers = collections.defaultdict(set)
    for file in files:
        if shard := SHARD.fullmatch(stem(file)):
            numbers[shard["name"], int(shard["total"])].add(int(shard["number"]))
    for (name, total), found in numbers.items():
        if len(found) < total:
            raise ValueError(
                f"it has only {len(found):,} of the {total:,} shards of {name}; "
                "fetch the others, or to read only these, name them or give a glob"
            )


def _one_format(files: Sequence[PurePath], size: Callable[[PurePath], int] | None) -> list[PurePath]:
    """Return `files` without those that repeat another in a second format, or that only list the texts beside them."""

    def rank(file: PurePath) -> tuple[bool, int]:
        return suffix(file) != inner_suffix(file), list(READERS).index(inner_suffix(file))

    def content(file: PurePath) -> tuple[str, ...]:
        folders = [name for name in file.parent.parts if not _FOLDER_OF_A_FORMAT.fullmatch(name)]
        return *folders, re.sub(r"-(\d+-of-.*|0+)$", "", stem(file))

    records = [file for file in files if inner_suffix(file) in READERS]
    texts = [file for file in files if inner_suffix(file) not in READERS]
    best = {content(file): rank(file) for file in sorted(records, key=rank, reverse=True)}
    repeated = {file for file in records if rank(file) != best[content(file)]}
    tables = [file for file in records if _is_table(file) and file not in repeated]
    if tables and texts:
        if size is None or 10 * sum(map(size, tables)) > sum(map(size, texts)):
            raise ValueError(
                f"it holds tables, such as {tables[0]}, and texts, such as {texts[0]}; "
                f"name the files to read, as with the glob **/*{suffix(tables[0])}"
            )
        repeated.update(tables)
    return [file for file in files if file not in repeated]


def _is_table(file: PurePath) -> bool:
    return inner_suffix(file) in READERS and inner_suffix(file) not in _LINES
