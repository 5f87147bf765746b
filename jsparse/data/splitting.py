"""Dividing a run's data into what trains and what validates."""

from collections.abc import Sequence
from typing import NamedTuple

from jsparse.config.data import DataConfig
from jsparse.data import held_out, in_memory
from jsparse.data.held_out import Part
from jsparse.data.loader import Loader
from jsparse.data.sources.files import Purpose, Sources, find_sources
from jsparse.data.tokens.token_files import TokenFile

DEFAULT_VAL_FRACTION = 0.1
DEFAULT_MAX_VAL_TOKENS = 500_000


class Entry(NamedTuple):
    """The files of one entry of `data`, or without `data_weights` those of all entries."""

    name: str
    train: Sources
    validation: Sources


class Split(NamedTuple):
    files: list[TokenFile]
    train: list[Part]
    validation: list[Part]
    taken: str = ""
    """A description of what was held out of the training data, or an empty string."""


def find_entries(config: DataConfig) -> list[Entry]:
    """Return the files of the data, apart for each entry that has a weight."""
    weights, data = config.data_weights, config.data
    if weights and data and len(weights) != len(data):
        raise ValueError(
            f"`data_weights` has {len(weights)} and `data` has {len(data)} entries; give one weight for each entry, "
            "and put a glob in quotes so that it stays one"
        )
    by_content = config.val_split == "content"
    purpose: Purpose = "train and validate" if by_content and not config.val_data else "train"
    entries = []
    for index, names in enumerate([(name,) for name in data] if weights and data else [data]):
        sources = find_sources(names, purpose)
        validation = Sources(texts=sources.validation, name="the validation split")
        if config.val_data:
            own = config.val_data if shares_validation(config) else config.val_data[index : index + 1]
            validation = find_sources(own, "validate", "`val_data`")
        entries.append(Entry(names[0], sources.without(validation), validation))
    return entries


def shares_validation(config: DataConfig) -> bool:
    """Say whether `val_data` serves all of the data together. With one entry for each weight, it serves them apart."""
    return len(config.val_data) not in (0, len(config.data_weights))


def split_entries(entries: Sequence[Entry], config: DataConfig, loader: Loader) -> list[Split]:
    """Open and divide each entry. What one of several trains on does not validate another."""
    opened = loader.open_all([entry.train for entry in entries])
    splits = [
        _split_entry(entry, files, config, loader, len(entries)) for entry, files in zip(entries, opened, strict=True)
    ]
    if len(splits) == 1:
        return splits
    if shares_validation(config):
        splits[1:] = [split._replace(validation=[]) for split in splits[1:]]
        loader.notes[:] = dict.fromkeys(loader.notes)
    train, end_of_text = [part for split in splits for part in split.train], loader.tokenizer.end_of_text
    for index, (entry, split) in enumerate(zip(entries, splits, strict=True)):
        unshared = held_out.without_shared(split.validation, train, end_of_text) if split.validation else []
        total, left = (held_out.count_records(parts, end_of_text) for parts in (split.validation, unshared))
        if left < total and config.val_split == "content":
            splits[index] = split._replace(validation=unshared)
            loader.notes.append(
                f"validation records of {in_memory.label(entry.name)} that are also trained on: {total - left:,} of "
                f"{total:,}; they are left out of validation"
            )
    return splits


def _split_entry(entry: Entry, files: list[TokenFile], config: DataConfig, loader: Loader, entries: int) -> Split:
    val_files = loader.open(entry.validation)
    if not config.val_data and len(files) > 1:
        val_files += [file for file in files if file.path.name == "val.bin"]
        files = [file for file in files if file.path.name != "val.bin"]
    if val_files:
        return Split(files + val_files, *_kept_apart(files, val_files, config, loader))
    return _held_out(files, config, DEFAULT_MAX_VAL_TOKENS / entries, loader.tokenizer.end_of_text)


def _held_out(files: list[TokenFile], config: DataConfig, most_tokens: float, end_of_text: int | None) -> Split:
    """Take the validation data out of `files`. Unless `val_fraction` is given, it has at most `most_tokens`."""
    fraction, total = config.val_fraction, sum(len(file.tokens) for file in files)
    if fraction is None:
        fraction = min(DEFAULT_VAL_FRACTION, most_tokens / max(total, 1))
    if config.val_split == "content":
        validation = held_out.drawn(files, fraction, end_of_text)
    else:
        validation = [held_out.tail(file, fraction) for file in files]
    taken = f"{sum(part.token_count for part in validation):,} of {total:,} tokens"
    if count := held_out.count_records(validation, end_of_text):
        taken = f"{count:,} of {held_out.count_records(list(map(Part.whole, files)), end_of_text):,} records ({taken})"
    where = "drawn by their content" if count and config.val_split == "content" else "from the end"
    return Split(files, [part.rest() for part in validation], validation, f"{taken}, {where}")


def _kept_apart(
    files: list[TokenFile], val_files: list[TokenFile], config: DataConfig, loader: Loader
) -> tuple[list[Part], list[Part]]:
    """Return the parts that train and those that validate. A record in both leaves validation, unless all would."""
    if config.val_fraction:
        loader.notes.append("`val_fraction` is not used, as the data has a validation split of its own")
    end_of_text = loader.tokenizer.end_of_text
    train, validation = list(map(Part.whole, files)), list(map(Part.whole, val_files))
    unshared = held_out.without_shared(validation, train, end_of_text)
    total, left = (held_out.count_records(parts, end_of_text) for parts in (validation, unshared))
    if left == total:
        return train, validation
    shared = f"validation records that are also trained on: {total - left:,} of {total:,}"
    if config.val_split == "content" and left:
        loader.notes.append(f"{shared}; they are left out of validation")
        return train, unshared
    if config.val_split == "content":
        rest = held_out.without_shared(train, validation, end_of_text)
        if held_out.count_records(rest, end_of_text):
            loader.notes.append(f"{shared}; they are left out of training")
            return rest, validation
        shared = "`val_data` holds all of `data`"
    loader.notes.append(f"{shared}, so the validation loss is not on held-out data")
    return train, validation
