"""The questions in some data: each record's tokens up to its last answer, and that answer as the reference.

They are cut from the tokens that training would read, so a model is asked exactly as it was taught.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jsparse.config.data import LABEL, SourceConfig
from jsparse.data.held_out import Part, record_bounds
from jsparse.data.loader import Loader, with_chosen_template
from jsparse.data.readers import arrow_files
from jsparse.data.readers.formats import READERS, suffix
from jsparse.data.records.columns import Columns
from jsparse.data.report import Report
from jsparse.data.sources.files import find_sources
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.data.tokens.encoder import DocumentEncoder
from jsparse.data.tokens.token_files import TokenFile

_ANY_LENGTH = 2**31 - 1


class Question(NamedTuple):
    prompt: list[int]
    reference: list[int]
    """The ids of the right answer, without the token that ends it."""
    is_chat: bool
    record: dict[str, Any] | None = None
    """The record as the user's file has it, if that was read."""


def questions_in(parts: Sequence[Part], tokenizer: Tokenizer) -> list[Question]:
    """Return a question for each record of `parts` that has an answer."""
    return [question for part in parts for question in _of_part(part, tokenizer) if question]


def read_questions(config: SourceConfig, tokenizer: Tokenizer, *, with_records: bool) -> list[Question]:
    """Return the questions in all of `config.data`. Prepared tokens have no records."""
    sources, loader = find_sources(config.data, "read"), Loader(config, _ANY_LENGTH, tokenizer, checks_ids=False)
    parts = list(map(Part.whole, loader.open_all([sources])[0]))
    if not (with_records and sources.texts and parts[-1].file.answers is not None):
        return questions_in(parts, loader.tokenizer)
    records = _records(sources.texts, config, with_chosen_template(tokenizer, config))
    pairs = zip(_of_part(parts[-1], loader.tokenizer), records, strict=True)
    recorded = [question._replace(record=record) for question, record in pairs if question]
    return questions_in(parts[:-1], loader.tokenizer) + recorded


def _of_part(part: Part, tokenizer: Tokenizer) -> Iterator[Question | None]:
    """Yield the question of each record. A chat that trains as several samples is asked for its latest answer."""
    file = part.file
    if file.offsets is None or file.answers is None:
        return
    bounds, stop_ids = record_bounds(file, tokenizer.end_of_text), set(tokenizer.stop_ids)
    first_samples = np.searchsorted(file.offsets, bounds)
    for record in np.flatnonzero(part.holds(bounds[:-1])):
        samples = range(first_samples[record], first_samples[record + 1])
        found = filter(None, (_of_sample(file, sample, stop_ids) for sample in samples))
        yield max(found, key=lambda question: len(question.prompt), default=None)


def _of_sample(file: TokenFile, sample: int, stop_ids: set[int]) -> Question | None:
    assert file.offsets is not None and file.answers is not None
    if file.objective and not file.fields[LABEL][sample]:  # A rejected or bad answer is no reference.
        return None
    span = slice(file.offsets[sample], file.offsets[sample + 1])
    ids, is_answer = file.tokens[span].tolist(), file.answers[span] > 0
    is_answer[:1] = False
    edges = np.flatnonzero(np.diff(is_answer, append=False)) + 1
    if not len(edges):
        return None
    start, stop = edges[-2:]
    reference = itertools.takewhile(lambda id_: id_ not in stop_ids, ids[start:stop])
    return Question(ids[:start], list(reference), file.chat_template is not None)


class _EveryColumn(Columns):
    """Makes the readers of Parquet and Arrow convert the columns that training has no use for, too."""

    def meaning(self, name: str) -> str:
        return name


def _records(files: Sequence[Path], config: SourceConfig, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """Return the user's record behind each record of the token file. Those that reading skips are left out."""
    by_place: dict[str, Any] = {}
    for path in files:
        read = READERS.get(suffix(path))
        if read is not None:
            columns = _EveryColumn if read in (arrow_files.read_parquet, arrow_files.read_arrow) else Columns
            by_place.update(read(path, config.encoding, columns(config), Report()))
    encoder = DocumentEncoder(files, config, tokenizer)
    return [by_place[encoder.place] for piece in encoder if not piece.continues]
