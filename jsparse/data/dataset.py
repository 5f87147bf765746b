"""From the data options to examples for training and validation."""

import functools
import hashlib
import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jsparse.config.data import DataConfig, SourceConfig
from jsparse.data import copies, paths, token_files
from jsparse.data.batches import Examples, Joined, Records, Samples, Windows, last_answers, row_length
from jsparse.data.chat_template import read_template, writes_alike
from jsparse.data.encoder import DocumentEncoder
from jsparse.data.overlap import count_shared
from jsparse.data.packing import Packed, packed_length
from jsparse.data.prepare import Progress, first_reading, prepare
from jsparse.data.sources import Sources, find_sources
from jsparse.data.token_files import TokenFile
from jsparse.data.tokenizers.loading import Tokenizer, load_tokenizer

DEFAULT_VAL_FRACTION = 0.1
DEFAULT_MAX_VAL_TOKENS = 500_000

_UNPACKED = "`pack` leaves plain text as it is: its documents already share rows, and each sees those before it"


@dataclass(frozen=True)
class Dataset:
    """`fingerprint` follows the tokens, answers, template, split and packing, not paths. `notes` are for the user."""

    train: Examples
    validation: Examples | None
    tokenizer: Tokenizer
    vocab_size: int
    fingerprint: str
    notes: list[str]
    files: Sequence[TokenFile] = ()

    def holds(self, ids: Collection[int]) -> list[int]:
        """Those of `ids` that occur in the data, ascending."""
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
    as_first_read: bool = False,
) -> Dataset:
    """The data of a run, prepared into the cache if need be. `vocab_size` is the model's, else the tokenizer's.

    With `as_first_read` the tokens are those that the first release made of the same files.
    """
    named = paths.expand(config.data)
    held_out = paths.expand(config.val_data, "`val_data`") if config.val_data else []
    tokenizer = _tokenizer_for([*named, *held_out], config)
    loader = _Loader(config, block_size, tokenizer, vocab_size or tokenizer.vocab_size, progress)
    if as_first_read:
        loader.prepare = first_reading

    sources, val_sources = find_sources(named), find_sources(held_out)
    train, validation = loader.open(sources.without(val_sources)), loader.open(val_sources)
    if not held_out and len(train) > 1:
        validation = [file for file in train if file.path.name == "val.bin"]
        train = [file for file in train if file.path.name != "val.bin"]
        if validation and config.val_fraction is not None:
            loader.notes.append("`val_fraction` is not used, as val.bin is the validation data")
    if not validation:
        fraction = config.val_fraction
        if fraction is None:
            total = sum(len(file.tokens) for file in train)
            fraction = min(DEFAULT_VAL_FRACTION, DEFAULT_MAX_VAL_TOKENS / max(total, 1))
        train, validation = map(list, zip(*(_split(file, fraction) for file in train), strict=True))

    identity: list[object] = [[(file.checksum, len(file.tokens)) for file in files] for files in (train, validation)]
    identity += [file.chat_template for file in (*train, *validation) if file.chat_template]
    length = loader.length([*train, *validation])
    training, checking = loader.examples(train, length), loader.examples(validation, length)
    if not len(training):
        raise ValueError(f"{copies.label(config.data[0], '`data` ')} leaves {_lack(train, block_size)}")
    if not len(checking) and config.val_fraction != 0:
        loader.notes.append("too little data for validation, so there is none; raise `val_fraction` or give `val_data`")
    if config.pack and loader.can_pack([*train, *validation]):
        length = packed_length(training, block_size, config.pack_min_rows)
        training, checking = Packed(training, length), Packed(checking, length)
        identity.append({"packed": length})
    fingerprint = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    # A spelled end token may end a turn, and not a document.
    shared, total = count_shared(train, validation, None if config.parse_special_tokens else tokenizer.end_of_text)
    if shared:
        loader.notes.append(f"validation records that are also trained on: {shared:,} of {total:,}")
    files = [*train, *validation]
    return Dataset(training, checking or None, loader.tokenizer, loader.vocab_size, fingerprint, loader.notes, files)


def load_examples(
    config: SourceConfig,
    block_size: int,
    tokenizer: Tokenizer,
    *,
    vocab_size: int | None = None,
    progress: Progress | None = None,
    pack: bool = False,
) -> tuple[Examples, list[str]]:
    """All of `config.data`, unsplit, in the tokens of `tokenizer`; and notes on what was skipped."""
    loader = _Loader(config, block_size, tokenizer, vocab_size or tokenizer.vocab_size, progress)
    files = loader.open(find_sources(paths.expand(config.data)))
    if {"train.bin", "val.bin"} <= {file.path.name for file in files}:
        loader.notes.append("train.bin and val.bin are scored together; name val.bin for the held-out loss")
    examples = loader.examples(files, loader.length(files))
    if not len(examples):
        raise ValueError(f"{copies.label(config.data[0], '`data` ')} holds {_lack(files, block_size)}")
    if pack and loader.can_pack(files):
        examples = Packed(examples, packed_length(examples, block_size))
    return examples, loader.notes


def open_files(
    config: SourceConfig, block_size: int, progress: Progress | None = None
) -> tuple[list[TokenFile], Tokenizer, list[str]]:
    """The tokens of `config.data` as a run would get them, their tokenizer, and the notes."""
    tokenizer = _tokenizer_for(named := paths.expand(config.data), config)
    loader = _Loader(config, block_size, tokenizer, tokenizer.vocab_size, progress)
    files = loader.open(sources := find_sources(named))
    if sources.texts and files[-1].offsets is None and (config.parse_special_tokens or tokenizer.end_of_text is None):
        lengths = DocumentEncoder(sources.texts, config, tokenizer).lengths()
        files[-1] = replace(files[-1], documents=np.cumsum([0, *lengths]))
    return files, loader.tokenizer, loader.notes


def prepare_folder(
    config: SourceConfig, out: Path, progress: Progress | None = None
) -> tuple[TokenFile, Tokenizer, list[str]]:
    """The tokens of `config.data`, written to the folder `out`; their tokenizer; and notes on what was skipped."""
    files, notes = paths.text_files(paths.expand(config.data))
    tokenizer = with_chosen_template(load_tokenizer(config.tokenizer), config)
    prepared = prepare(files, config, tokenizer, out.expanduser(), progress)
    return prepared, tokenizer, [*notes, *prepared.notes]


def with_chosen_template(tokenizer: Tokenizer, config: SourceConfig) -> Tokenizer:
    """`tokenizer` with the template of `chat_template`, if one is named."""
    return tokenizer.with_template(read_template(config.chat_template)) if config.chat_template else tokenizer


def _tokenizer_for(named: Sequence[Path], config: SourceConfig) -> Tokenizer:
    """A prepared folder's own, unless another is named."""
    own = next(filter(token_files.is_prepared, named), None)
    return load_tokenizer(own if own and config.tokenizer == SourceConfig.tokenizer else config.tokenizer)


class _Loader:
    """Opens data for one model, and gathers the notes."""

    def __init__(
        self, config: SourceConfig, block_size: int, tokenizer: Tokenizer, vocab_size: int, progress: Progress | None
    ) -> None:
        if block_size < 1:
            raise ValueError(f"`block_size` is {block_size}; give at least 1")
        self.config, self.block_size, self.vocab_size = config, block_size, vocab_size
        self.prepare: Callable[..., TokenFile] = functools.partial(prepare, progress=progress)
        self.tokenizer = with_chosen_template(tokenizer, config)
        self.notes: list[str] = []

    def open(self, sources: Sources) -> list[TokenFile]:
        """Token files as they are, then one for all the text."""
        self.notes += sources.notes
        opened = [self._open_tokens(path) for path in sources.tokens]
        if sources.texts:
            prepared = self.prepare(sources.texts, self.config, self.tokenizer)
            opened.append(self._checked(prepared, copies.label(sources.named_texts[0])))
        return opened

    def _open_tokens(self, path: Path) -> TokenFile:
        if path.is_dir():
            return self._checked(token_files.open_folder(path), str(path))
        file, meta = self._checked(token_files.open_bin(path, self.tokenizer), str(path)), path.with_name("meta.pkl")
        note = f"{meta} is a pickle and is not read: ids are taken for {self.tokenizer.name}'s"
        if meta.exists() and note not in self.notes:
            self.notes.append(note)
        return file

    def length(self, files: Sequence[TokenFile]) -> int:
        """Of a row that holds one example."""

        def need(file: TokenFile) -> int:
            if file.offsets is None:
                return self.block_size
            if file.answers is None:
                return np.diff(file.offsets).max(initial=0) - 1
            return last_answers(file.offsets, file.answers, self.block_size).max(initial=0)

        return row_length(int(max([1, *map(need, files)])), self.block_size)

    def can_pack(self, files: Sequence[TokenFile]) -> bool:
        """Whether any of them holds records. A text fills its rows as it is."""
        for file in files:
            start = file.tokens[: 4 * self.block_size] if file.offsets is None else file.tokens[:0]
            if np.count_nonzero(start == self.tokenizer.end_of_text) > 4 and _UNPACKED not in self.notes:
                self.notes.append(_UNPACKED)
        return any(file.offsets is not None for file in files)

    def examples(self, files: Sequence[TokenFile], length: int) -> Examples:
        def part(file: TokenFile) -> Examples:
            if file.offsets is None:
                return Windows(file.tokens, length)
            if file.answers is None:
                return Samples(file.tokens, file.offsets, length, self.vocab_size)
            return Records(file.tokens, file.offsets, file.answers, length)

        return part(files[0]) if len(files) == 1 else Joined(list(map(part, files)))

    def _checked(self, file: TokenFile, origin: str) -> TokenFile:
        if file.tokenizer_fingerprint not in (None, self.tokenizer.fingerprint):
            raise ValueError(
                f"{origin} was prepared with another tokenizer than {self.tokenizer.name}; "
                "give the text itself, or prepare it again with that `tokenizer`"
            )
        if file.chat_template:
            template = self.tokenizer.chat_template or file.chat_template
            if not writes_alike(template, file.chat_template):
                raise ValueError(
                    f"{origin} was prepared with another chat template than the one in use; "
                    "give the records themselves, or prepare them again with that `chat_template`"
                )
            self.tokenizer = self.tokenizer.with_template(template)
        self.notes += [note for note in file.notes if note not in self.notes or note[-1].isdigit()]  # Counts add up.
        if file.offsets is not None and file.answers is not None:
            self._count_long(file.offsets, file.answers, origin)
        if file.offsets is not None and file.answers is None:
            self._count_skipped(file.tokens, file.offsets, origin)
        elif file.largest_id >= self.vocab_size:
            self.tokenizer.check_rows([file.largest_id], self.vocab_size, origin)
            raise ValueError(
                f"{origin} holds the id {file.largest_id}, and the vocabulary has {self.vocab_size}; "
                "give the `tokenizer` that fits the data and the model"
            )
        return file

    def _count_long(self, offsets: np.ndarray, answers: np.ndarray, origin: str) -> None:
        needs = last_answers(offsets, answers)
        if (long := needs > self.block_size).any():
            skipped = np.count_nonzero(long & (last_answers(offsets, answers, self.block_size) == 0))
            self.notes.append(
                f"records in {origin} longer than `block_size` {self.block_size}: {long.sum():,} of {len(long):,} "
                f"({long.sum() - skipped:,} cut short, {skipped:,} skipped as no answer fits); "
                f"the longest needs {needs.max():,}"
            )

    def _count_skipped(self, tokens: np.ndarray, offsets: np.ndarray, origin: str) -> None:
        def count_outside(ids: np.ndarray) -> int:
            blocks = np.array_split(ids, 1 + len(ids) // 2**22)
            return sum(int(np.count_nonzero((block < 0) | (block >= self.vocab_size))) for block in blocks)

        lengths = np.diff(offsets)
        firsts = offsets[:-1][lengths > 0]  # A sample's first token is never a target.
        outside = count_outside(tokens) - count_outside(tokens[firsts])
        if outside and outside == len(tokens) - len(firsts):
            raise ValueError(
                f"every target in {origin} is outside the vocabulary of {self.vocab_size}; give the right `tokenizer`"
            )
        if short := np.count_nonzero(lengths < 2):
            self.notes.append(f"samples under two tokens skipped: {short:,}")
        if outside:
            self.notes.append(f"targets outside the vocabulary of {self.vocab_size:,} skipped: {outside:,}")


def _lack(files: Sequence[TokenFile], block_size: int) -> str:
    if any(file.answers is not None for file in files):
        return f"no answer within `block_size` {block_size}; raise that, or shorten the prompts"
    return "no two tokens in a row; give more data"


def _split(file: TokenFile, fraction: float) -> tuple[TokenFile, TokenFile]:
    """All but the last `fraction` of the tokens, and those. Samples stay whole, and a lone token is not held out."""
    count = int(fraction * len(file.tokens))
    cut = len(file.tokens) - (count if count > 1 else 0)
    if file.offsets is None:
        return replace(file, tokens=file.tokens[:cut]), replace(file, tokens=file.tokens[cut:])
    sample = np.searchsorted(file.offsets, cut)
    cut = file.offsets[sample]
    head, tail = (None, None) if file.answers is None else (file.answers[:cut], file.answers[cut:])
    return (
        replace(file, tokens=file.tokens[:cut], offsets=file.offsets[: sample + 1], answers=head),
        replace(file, tokens=file.tokens[cut:], offsets=file.offsets[sample:] - cut, answers=tail),
    )
