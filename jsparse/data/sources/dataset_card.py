"""The `configs` in the card of a data set, which is its README.md: its subsets, and the files of their splits."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from jsparse.data.sources.layout import Layout, find_layout, is_description, split_named, words

CARD = "README.md"


class Subset(NamedTuple):
    """One of `configs`. `splits` gives the globs of each split; without any, the names in `folder` tell."""

    name: str
    is_default: bool
    folder: str
    splits: dict[str, list[str]]


def read_subsets(card: Path) -> list[Subset]:
    """Return the subsets that the card declares, if any."""
    text = card.read_text("utf-8-sig", errors="replace").lstrip()
    header = text[3:].partition("\n---")[0]
    if not text.startswith("---") or "\nconfigs:" not in header:
        return []
    import yaml

    try:
        return list(map(_subset, yaml.safe_load(header)["configs"] or ()))
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise ValueError(
            f"the 'configs' in its {CARD} cannot be read ({cause}); mend them, or name the files"
        ) from None


def card_layout(subsets: Sequence[Subset], files: Sequence[PurePath], choice: str = "") -> Layout | None:
    """Return the layout of `choice` (SUBSET, SPLIT or SUBSET/SPLIT) or the default, or `None` if it names none."""
    name, _, split = choice.partition("/")
    subset = next((subset for subset in subsets if subset.name == name), None)
    if subset is None:
        subset, split = _default(subsets), choice
    if split and (subset is None or split not in subset.splits):
        return None
    if subset is None:
        names = ", ".join(subset.name for subset in subsets[:10])
        raise ValueError(f"it has the subsets {names}; add one to its address or path, or a glob for several")
    if not subset.splits:
        inside = [file.relative_to(subset.folder) for file in files if file.is_relative_to(subset.folder)]
        return Layout(*([subset.folder / file for file in found] for found in find_layout(inside)))
    train = [split] if split else _training_splits(subset)
    validation, test = (
        [name for name in subset.splits if split_named(name) == kind] for kind in ("validation", "test")
    )
    if train:  # Of val_sft and val_gen, the first goes with train_sft.
        validation = [name for name in validation if words(name)[1:] == words(train[0])[1:]] or validation
    validation = [] if split in (*validation, *test) else validation
    layout = Layout(*(_files_of(subset, names, files) for names in (train, validation, test)))
    held_out = set() if split else {*layout.validation, *layout.test}
    return layout._replace(train=[file for file in layout.train if file not in held_out] or layout.train)


def _subset(config: dict[str, Any]) -> Subset:
    given = config.get("data_files") or []
    if isinstance(given, dict):
        given = [given] if "split" in given else [{"split": split, "path": path} for split, path in given.items()]
    splits: dict[str, list[str]] = {}
    for entry in [given] if isinstance(given, str) else given:
        split, globs = ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        splits.setdefault(str(split), []).extend([globs] if isinstance(globs, str) else map(str, globs))
    name = str(config.get("config_name", "default"))
    return Subset(name, bool(config.get("default")), str(config.get("data_dir") or ""), splits)


def _default(subsets: Sequence[Subset]) -> Subset | None:
    marked = [subset for subset in subsets if subset.is_default]
    named = [subset for subset in subsets if subset.name == "default" or len(subsets) == 1]
    return next(iter(marked or named), None)


def _training_splits(subset: Subset) -> list[str]:
    if "train" in subset.splits:
        return ["train"]
    names = [name for name in subset.splits if split_named(name) == "train"]
    names = names or [name for name in subset.splits if split_named(name) is None]
    if len(names) > 1:
        raise ValueError(
            f"it has several training splits, {', '.join(names[:10])}; "
            f"add the one that you want to its address, as in /{names[0]}, or give a glob of its files"
        )
    return names


def _files_of(subset: Subset, splits: Sequence[str], files: Sequence[PurePath]) -> list[PurePath]:
    found: list[PurePath] = []
    for split in splits:
        globs = [PurePath(subset.folder, glob).parts for glob in subset.splits[split]]
        matches = [file for file in files if any(_matches(file.parts, glob) for glob in globs)]
        matches = [file for file in matches if not is_description(file)]
        if not matches and split_named(split) in ("train", None):
            raise ValueError(
                f"its {CARD} gives {' '.join(subset.splits[split][:3])} for the split {split}, "
                "and it has no such file; fetch those files, or name the ones to read"
            )
        found += matches
    return found


def _matches(parts: Sequence[str], glob: Sequence[str]) -> bool:
    """Tell whether a path matches a glob, in which only `**` crosses folders."""
    if not parts or not glob:
        return not parts and not glob
    if glob[0] == "**":
        return len(glob) == 1 or _matches(parts, glob[1:]) or _matches(parts[1:], glob)
    return fnmatch.fnmatchcase(parts[0], glob[0]) and _matches(parts[1:], glob[1:])
