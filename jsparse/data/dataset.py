"""From the data options to examples for training and validation."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jsparse.config.data import DataConfig, SourceConfig
from jsparse.data import in_memory, splitting
from jsparse.data.batches import Examples, length_groups
from jsparse.data.held_out import Part
from jsparse.data.loader import Loader, with_chosen_template
from jsparse.data.mixing import Source
from jsparse.data.packing import pack_rows, packed_length
from jsparse.data.readers.documents import DocumentReader
from jsparse.data.report import Report
from jsparse.data.rows import Rows
from jsparse.data.scored import SampleTable, objective_of
from jsparse.data.sources.files import find_sources
from jsparse.data.tokenizers.loading import Tokenizer, load_tokenizer
from jsparse.data.tokens import token_files
from jsparse.data.tokens.prepare import Progress, prepare
from jsparse.data.tokens.token_files import TokenFile


@dataclass(frozen=True)
class Dataset:
    """A run's examples. `fingerprint` follows the tokens, answers, template, split and packing, and not the paths."""

    train: Examples
    validation: Examples | None
    tokenizer: Tokenizer
    vocab_size: int
    fingerprint: str
    notes: list[str]
    files: Sequence[TokenFile] = ()
    """The token files of training and of validation, each whole."""
    block_size: int = 0
    """The row length that was asked for, or more if it has grown to hold the longest record."""
    held_out: str = ""
    """A description of what was taken from the training data for validation, or an empty string."""
    validation_parts: Sequence[Part] = ()
    """The tokens of `validation`, with every record whole."""
    sources: Sequence[Source] = ()
    """The same examples for each entry of `data`, if `data_weights` mixes several."""
    objective: str = "sft"
    samples: SampleTable | None = None
    """What the numbers in the batches stand for, under any objective but sft."""

    @property
    def validation_fingerprint(self) -> str:
        """A hash of the validation tokens and of their sources' weights, whatever trains beside them."""
        parts = _identity([], list(self.validation_parts), with_spans=True)
        shares = [source.share for source in self.sources if source.validation is not None]
        return hashlib.sha256(json.dumps([parts, shares]).encode()).hexdigest()

    def holds(self, ids: Collection[int]) -> list[int]:
        """Return those of `ids` that occur in the data, ascending."""
        wanted, found = np.array(list(ids), np.int64), set()
        for file in self.files if ids else ():
            for block in np.array_split(file.tokens, 1 + len(file.tokens) // 2**22):
                found.update(np.unique(block[np.isin(block, wanted)]).tolist())
        return sorted(found)


def load_dataset(
    config: DataConfig,
    block_size: int,
    *,
    vocab_size: int | None = None,
    progress: Progress | None = None,
    context: int | None = None,
    checks_ids: bool = True,
) -> Dataset:
    """Load a run's data, which is tokenized into the cache if need be. `vocab_size` defaults to the tokenizer's.

    Records that pass `block_size` are cut there, unless a `context` is given up to which their rows may grow.
    """
    found = splitting.find_entries(config)
    named = [path for entry in found for path in (*entry.train.tokens, *entry.validation.tokens)]
    tokenizer = _tokenizer_for(named, config)
    loader = Loader(
        config, block_size, tokenizer, vocab_size=vocab_size, progress=progress, context=context, checks_ids=checks_ids
    )
    splits = splitting.split_entries(found, config, loader)
    train = [part for split in splits for part in split.train]
    validation = [part for split in splits for part in split.validation]
    files = [file for split in splits for file in split.files]

    short_block_size = min(config.short_block_size or block_size, block_size)
    objective = objective_of(files, config.objective, config.data[0])
    rows = Rows(files, loader.block_size, short_block_size, loader.vocab_size, objective)
    train_rows = rows.of(train)
    for entry, split in zip(found, splits, strict=True):
        if not len(train_rows if len(splits) == 1 else rows.of(split.train)):
            missing = _what_is_missing(split.files, loader.block_size)
            raise ValueError(f"{in_memory.label(entry.name, '`data` ')} leaves {missing}")
    identity = _identity(train, validation, with_spans=config.val_split == "content")
    if objective != "sft":
        identity.append({"objective": objective})
    length = None
    if config.pack and loader.can_pack(files):
        length = packed_length(train_rows, short_block_size, config.pack_min_rows)
        identity.append({"packed": length})

    def packed(examples: Examples) -> Examples:
        return examples if length is None else pack_rows(examples, length)

    def validating(parts: Sequence[Part], name: str = "") -> Examples | None:
        examples = packed(rows.of(parts)) or None
        if examples is None and config.val_fraction != 0:
            problem = f"too little data{name} for validation, so there is none"
            loader.notes.append(f"{problem}; raise `val_fraction` or give `val_data`")
        return examples

    train_rows, val_rows, sources = packed(train_rows), validating(validation), []
    if len(rows.lengths) > 1:
        identity.append({"lengths": rows.lengths})
        loader.notes.append(_describe_groups(train_rows))
    if len(splits) > 1:
        shares = [weight / sum(config.data_weights) for weight in config.data_weights]
        identity.append({"shares": shares})
        has_own = val_rows is not None and not splitting.shares_validation(config)
        for entry, split, share in zip(found, splits, shares, strict=True):
            name = in_memory.label(entry.name)
            own = validating(split.validation, f" in {name}") if has_own else None
            sources.append(Source(name, share, packed(rows.of(split.train)), own))
    return Dataset(
        train=train_rows,
        validation=val_rows,
        tokenizer=loader.tokenizer,
        vocab_size=loader.vocab_size,
        fingerprint=hashlib.sha256(json.dumps(identity).encode()).hexdigest(),
        notes=loader.notes,
        files=files,
        block_size=loader.block_size,
        validation_parts=validation,
        held_out="; ".join(split.taken for split in splits if split.taken) if val_rows else "",
        sources=sources,
        objective=objective,
        samples=rows.samples,
    )


def load_whole(
    config: SourceConfig,
    block_size: int,
    tokenizer: Tokenizer,
    *,
    vocab_size: int | None = None,
    progress: Progress | None = None,
    pack: bool = False,
    context: int | None = None,
) -> Dataset:
    """Return all of `config.data` in the tokens of `tokenizer` as `train`, with nothing held out or fingerprinted."""
    loader = Loader(config, block_size, tokenizer, vocab_size=vocab_size, progress=progress, context=context)
    (files,) = loader.open_all([find_sources(config.data, "read")])
    if {"train.bin", "val.bin"} <= {file.path.name for file in files}:
        files = [file for file in files if file.path.name != "val.bin"]
        loader.notes.append("train.bin is read, and val.bin is left out; name val.bin alone for the held-out loss")
    objective = objective_of(files, config.objective, config.data[0])
    rows = Rows(files, loader.block_size, block_size, loader.vocab_size, objective)
    examples = rows.of(list(map(Part.whole, files)))
    if not len(examples):
        raise ValueError(
            f"{in_memory.label(config.data[0], '`data` ')} holds {_what_is_missing(files, loader.block_size)}"
        )
    if pack and loader.can_pack(files):
        examples = pack_rows(examples, packed_length(examples, block_size))
    return Dataset(
        train=examples,
        validation=None,
        tokenizer=loader.tokenizer,
        vocab_size=loader.vocab_size,
        fingerprint="",
        notes=loader.notes,
        files=files,
        block_size=loader.block_size,
        objective=objective,
        samples=rows.samples,
    )


def open_files(
    config: SourceConfig, block_size: int, progress: Progress | None = None
) -> tuple[list[TokenFile], Tokenizer, list[str]]:
    """Return the tokens of `config.data` as a run would get them, their tokenizer, and the notes."""
    sources = find_sources(config.data, "train")
    loader = Loader(config, block_size, _tokenizer_for(sources.tokens, config), progress=progress)
    (files,) = loader.open_all([sources])
    objective_of(files, config.objective, config.data[0])
    return files, loader.tokenizer, loader.notes


def prepare_folder(
    config: SourceConfig, out: Path, progress: Progress | None = None
) -> tuple[TokenFile, Tokenizer, list[str]]:
    """Write the tokens of `config.data` to the folder `out`. Return them, their tokenizer and the notes."""
    sources = find_sources(config.data, "train")
    if sources.tokens:
        raise ValueError(f"{sources.tokens[0]} holds tokens already; give it to a run as it is, or prepare its text")
    tokenizer = with_chosen_template(load_tokenizer(config.tokenizer), config)
    prepared = prepare(sources.texts, config, tokenizer, out.expanduser(), progress)
    return prepared, tokenizer, [*sources.notes, *prepared.notes]


def _tokenizer_for(named: Sequence[Path], config: SourceConfig) -> Tokenizer:
    """Return a prepared folder's own tokenizer, unless another is named."""
    own = next(filter(token_files.is_prepared, named), None)
    return load_tokenizer(own if own and config.tokenizer == SourceConfig.tokenizer else config.tokenizer)


def _identity(train: list[Part], validation: list[Part], *, with_spans: bool) -> list[object]:
    """Return JSON that tells one split of some tokens from any other. A split by position needs only the counts."""
    identity: list[object] = [[(part.file.checksum, part.token_count) for part in side] for side in (train, validation)]
    identity += [part.file.chat_template for part in (*train, *validation) if part.file.chat_template]
    if with_spans:
        identity += [hashlib.sha256(part.spans.astype("<i8").tobytes()).hexdigest() for part in (*train, *validation)]
    return identity


def _describe_groups(training: Examples) -> str:
    _, *longer = length_groups(training)
    rows = ", ".join(f"{len(group):,} of {group.length:,} tokens" for group in longer)
    return f"long records train whole in steps of their own, with these rows: {rows}"


def _what_is_missing(files: Sequence[TokenFile], block_size: int) -> str:
    if any(file.objective for file in files):
        return f"no record whose answers fit `block_size` {block_size} whole; raise that, or shorten them"
    if any(file.answers is not None for file in files):
        return f"no answer within `block_size` {block_size}; raise that, or shorten the prompts"
    return "no two tokens in a row; give more data"


def read_documents(
    path: str | os.PathLike[str], *, encoding: str | None = None, text_field: str = "text"
) -> Iterator[str]:
    """Yield the documents of a file, folder or glob, one at a time.

    A plain text is one document, and so is a record of JSON or a table. A literal `<|endoftext|>` parts documents,
    and blank ones are left out. `encoding` is that of files without a byte-order mark, by default UTF-8.
    """
    sources = find_sources([path], "read", "path")
    if sources.tokens:
        raise ValueError(f"{sources.tokens[0]} holds token ids, not text; give a file of text")
    for document in DocumentReader(sources.texts, SourceConfig(encoding=encoding, text_field=text_field), Report()):
        if not isinstance(document.content, Iterator):
            what = "token ids" if isinstance(document.content, list) else "an instruction"
            raise ValueError(f"{document.place} holds {what}, not text; give a file of text")
        yield "".join(document.content)
