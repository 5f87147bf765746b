"""Which files of a folder or of a data set on the hub hold records, and of which split."""

import collections
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from jsparse.data.readers.containers import READERS, inner_suffix, suffix
from jsparse.data.sources.split_names import SHARD, Layout, by_split, stem

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst")

_LINES = (".jsonl", ".ndjson")
# Of one file in several formats, the first is taken.
_FORMATS = (".parquet", ".arrow", ".feather", *_LINES, ".csv", ".tsv", ".json")
_FOLDER_OF_A_FORMAT = re.compile(rf"(?i)data|default|raw|original|train|.*({'|'.join(end[1:] for end in _FORMATS)}).*")
_OF_DATASETS = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|cache-.*\.arrow|\..*", re.IGNORECASE)
_ABOUT_NAMES = "readme|licen[cs]e|copying|notice|citation|changelog|requirements|authors"
_ABOUT = re.compile(rf"({_ABOUT_NAMES})\b.*", re.IGNORECASE)
_LIST = re.compile(
    r"(?i)(.*[_.-])?(metadata|manifest|config|stats|statistics)|meta|index|list|catalog|info|settings|sample_submission"
    f"|{_ABOUT_NAMES}"
)


def is_description(file: PurePath) -> bool:
    """Whether it is one of the files that lie beside the records, such as a README."""
    is_about = inner_suffix(file) not in READERS and _ABOUT.fullmatch(file.name.replace("_", "-"))
    return bool(is_about or _OF_DATASETS.fullmatch(file.name))


def find_layout(files: Sequence[PurePath], size: Callable[[PurePath], int] | None = None) -> Layout:
    """Sort `files`, which are relative to the data set. `size` gives the bytes of one, if they are known."""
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
    """`files` without those that repeat another in a second format, or that only list the texts beside them."""

    def rank(file: PurePath) -> tuple[bool, int]:
        return suffix(file) != inner_suffix(file), _FORMATS.index(inner_suffix(file))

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


def _is_lines(file: PurePath) -> bool:
    return inner_suffix(file) in _LINES


def _is_table(file: PurePath) -> bool:
    return inner_suffix(file) in READERS and not _is_lines(file)
