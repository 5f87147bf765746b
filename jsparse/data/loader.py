"""Opening the token files of some data for one model, and checking that they fit it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jsparse.config.data import SourceConfig
from jsparse.data import in_memory
from jsparse.data.batches import last_answers, row_length
from jsparse.data.chat.encoding import read_template
from jsparse.data.chat.template import writes_alike
from jsparse.data.sources.files import Sources
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.data.tokens import token_files
from jsparse.data.tokens.prepare import Progress, check_columns, prepare
from jsparse.data.tokens.token_files import TokenFile

_UNPACKED = "`pack` leaves plain text as it is: its documents already share rows, and each sees those before it"


def with_chosen_template(tokenizer: Tokenizer, config: SourceConfig) -> Tokenizer:
    """Return `tokenizer` with the template of `chat_template`, if one is named."""
    return tokenizer.with_template(read_template(config.chat_template)) if config.chat_template else tokenizer


class Loader:
    """Opens data and gathers the notes.

    With a `context`, `block_size` grows up to it to hold every record; without, it cuts them. `checks_ids` may be
    false for tokens that are known to be those of a run.
    """

    def __init__(
        self,
        config: SourceConfig,
        block_size: int,
        tokenizer: Tokenizer,
        *,
        vocab_size: int | None = None,
        progress: Progress | None = None,
        context: int | None = None,
        checks_ids: bool = True,
    ) -> None:
        if block_size < 1:
            raise ValueError(f"`block_size` is {block_size}; give at least 1")
        self.config, self.block_size, self.vocab_size = config, block_size, vocab_size or tokenizer.vocab_size
        self._progress, self._context, self._checks_ids = progress, context, checks_ids
        self.tokenizer = with_chosen_template(tokenizer, config)
        self.notes: list[str] = []

    def open(self, sources: Sources) -> list[TokenFile]:
        """Open the token files of `sources`, then one made of all its text."""
        self.notes += sources.notes
        opened = [self._open_tokens(path) for path in sources.tokens]
        if sources.texts:
            prepared = prepare(sources.texts, self.config, self.tokenizer, progress=self._progress)
            opened.append(self._checked(prepared, sources.name))
        return opened

    def open_all(self, entries: Sequence[Sources]) -> list[list[TokenFile]]:
        """Open each of `entries`, whose records must have all of `columns` among them."""
        opened = [self.open(sources) for sources in entries]
        absent = [files[-1].absent_columns for sources, files in zip(entries, opened, strict=True) if sources.texts]
        check_columns([name for names in absent for name in names if all(name in others for others in absent)])
        return opened

    def can_pack(self, files: Sequence[TokenFile]) -> bool:
        """Tell whether any of `files` holds records. A text fills its rows as it is."""
        for file in files:
            start = file.tokens[: 4 * self.block_size] if file.offsets is None else file.tokens[:0]
            if np.count_nonzero(start == self.tokenizer.end_of_text) > 4 and _UNPACKED not in self.notes:
                self.notes.append(_UNPACKED)
        return any(file.offsets is not None for file in files)

    def _open_tokens(self, path: Path) -> TokenFile:
        if path.is_dir():
            return self._checked(token_files.open_folder(path), in_memory.label(path))
        file = self._checked(token_files.open_bin(path, self.tokenizer), str(path))
        meta = path.with_name("meta.pkl")
        is_narrow = path.name != "val.bin" and 10 * file.largest_id < self.tokenizer.vocab_size
        if meta.exists() and is_narrow and self._checks_ids:
            raise ValueError(
                f"{path} has no id above {file.largest_id}, so it is in the vocabulary of {meta}, which is a pickle "
                f"and is not read, and not in {self.tokenizer.name}'s; give the text itself, or its `tokenizer`"
            )
        note = f"{meta} is a pickle and is not read: ids are taken for {self.tokenizer.name}'s"
        if meta.exists() and note not in self.notes:
            self.notes.append(note)
        return file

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
            self._fit_long(file.offsets, file.answers, origin, file.objective)
        if file.offsets is not None and file.answers is None:
            self._check_lists(file.tokens, file.offsets, origin)
        elif file.largest_id >= self.vocab_size:
            self.tokenizer.check_rows([file.largest_id], self.vocab_size, origin)
            raise ValueError(
                f"{origin} holds the id {file.largest_id}, and the vocabulary has {self.vocab_size}; "
                "give the `tokenizer` that fits the data and the model"
            )
        return file

    def _fit_long(self, offsets: np.ndarray, answers: np.ndarray, origin: str, objective: str | None) -> None:
        lengths = last_answers(offsets, answers)
        if objective == "dpo":
            lengths = lengths.reshape(-1, 2).max(axis=1)
        long = lengths > self.block_size
        if not long.any():
            return
        if self._context is None and objective:
            self.notes.append(
                f"records in {origin} left out whole, as a prompt with its answer is longer than `block_size` "
                f"{self.block_size}: {long.sum():,} of {len(long):,}; the longest needs {lengths.max():,}"
            )
        elif self._context is None:
            skipped = np.count_nonzero(long & (last_answers(offsets, answers, self.block_size) == 0))
            self.notes.append(
                f"records in {origin} longer than `block_size` {self.block_size}: {long.sum():,} of {len(long):,} "
                f"({long.sum() - skipped:,} cut short, {skipped:,} skipped as no answer fits); "
                f"the longest needs {lengths.max():,}"
            )
        elif too_long := np.count_nonzero(lengths > self._context):
            raise ValueError(
                f"{too_long:,} of the {len(lengths):,} records in {origin} pass the model's context of "
                f"{self._context:,} tokens, and the longest needs {lengths.max():,}; shorten them, "
                f"or {'leave them out' if objective else 'cut them there'} with `block_size` {self._context}"
            )
        else:
            self.block_size = row_length(int(lengths.max()), self._context)

    def _check_lists(self, tokens: np.ndarray, offsets: np.ndarray, origin: str) -> None:
        def count_outside(ids: np.ndarray) -> int:
            blocks = np.array_split(ids, 1 + len(ids) // 2**22)
            return sum(int(np.count_nonzero((block < 0) | (block >= self.vocab_size))) for block in blocks)

        lengths = np.diff(offsets)
        firsts = offsets[:-1][lengths > 0]  # A sample's first token is never a target.
        foreign = count_outside(tokens)
        targets = foreign - count_outside(tokens[firsts])
        if targets and targets == len(tokens) - len(firsts):
            raise ValueError(
                f"every target in {origin} is outside the vocabulary of {self.vocab_size}; give the right `tokenizer`"
            )
        if foreign and self._checks_ids and not self.config.skip_bad_records:
            raise ValueError(
                f"{foreign:,} of the {len(tokens):,} ids in {origin} are outside the vocabulary of "
                f"{self.vocab_size:,}; give the `tokenizer` that made them, or pass over them with `skip_bad_records`"
            )
        if short := np.count_nonzero(lengths < 2):
            self.notes.append(f"samples under two tokens skipped: {short:,}")
        if targets:
            self.notes.append(f"targets outside the vocabulary of {self.vocab_size:,} skipped: {targets:,}")
