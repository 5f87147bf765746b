"""Records as the model sees them: their tokens, which of those train, and how long all of them are."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jsparse.config.data import LABEL, SIDES
from jsparse.data.batches import IGNORE, Examples
from jsparse.data.packing import Packed
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.data.tokens.token_files import TokenFile


class Record(NamedTuple):
    ids: np.ndarray  # [n]
    loss: np.ndarray  # bool [n]


def records(files: Sequence[TokenFile], tokenizer: Tokenizer, block_size: int) -> Iterator[Record]:
    """Yield each record, or each document of a text. Instructions are cut at `block_size`, preferences never."""
    for file in files:
        for start, stop in itertools.pairwise(map(int, file.bounds(tokenizer.end_of_text))):
            if file.answers is None:
                ids = file.tokens[start:stop]
                loss = (ids >= 0) & (ids < tokenizer.vocab_size)
            else:
                kept = slice(start, stop if file.objective else min(stop, start + block_size + 1))
                ids, loss = file.tokens[kept], file.answers[kept] > 0
            if file.offsets is not None:
                loss[:1] = False  # Nothing comes before it to predict it from.
            yield Record(ids, loss)


def sides(files: Sequence[TokenFile]) -> Iterator[tuple[int, str | None]]:
    """Yield for each of `records` its number, which a pair's two share, and if it is "chosen" or "rejected"."""
    number = 0
    for file in files:
        for is_chosen in file.fields[LABEL] if file.objective else ():
            number += bool(is_chosen) or file.objective == "kto"
            yield number, SIDES[not is_chosen]
    yield from zip(itertools.count(number + 1), itertools.repeat(None))


def first_row(examples: Examples) -> Record:
    """Return the first example as training reads it, up to its last target."""
    batch = (examples.examples if isinstance(examples, Packed) else examples).take([0])
    trained = batch.targets[0] != IGNORE
    length = len(np.trim_zeros(trained, "b"))
    last = batch.targets[0, :length][-1:]
    return Record(np.append(batch.inputs[0, :length], last), np.append(False, trained[:length]))


def describe(record: Record, tokenizer: Tokenizer, limit: int) -> str:
    """Show a record's size, then a line of at most `limit` tokens for each stretch that trains or does not."""
    ids, loss = record
    lines = [f"{len(ids):,} tokens, {np.count_nonzero(loss):,} of them trained"]

    def text(start: int, stop: int) -> str:
        return repr(tokenizer.decode_after(ids[max(start - 4, 0) : start], ids[start:stop]))

    edges = [0, *(np.flatnonzero(np.diff(loss)) + 1).tolist(), len(ids)] if len(ids) else []
    for start, stop in itertools.pairwise(edges):
        hidden = stop - start - limit // 2 * 2
        if hidden > 0:
            shown = f"{text(start, start + limit // 2)} ... {hidden:,} tokens ... {text(stop - limit // 2, stop)}"
        else:
            shown = text(start, stop)
        lines.append(f"  {'trained' if loss[start] else 'context'}  {shown}")
    return "\n".join(lines)


def describe_preferences(files: Sequence[TokenFile]) -> str:
    labels = np.concatenate([file.fields[LABEL] for file in {file.checksum: file for file in files}.values()])
    good = np.count_nonzero(labels)
    return f"{good:,} pairs" if files[0].objective == "dpo" else f"{good:,} good and {len(labels) - good:,} bad answers"


def describe_lengths(files: Sequence[TokenFile], tokenizer: Tokenizer) -> str:
    lengths = np.concatenate([np.diff(file.bounds(tokenizer.end_of_text)) for file in files])
    if not len(lengths):
        return "0 records"
    trained = sum(len(file.tokens) if file.answers is None else np.count_nonzero(file.answers) for file in files)
    answers = f", {trained:,} of them in answers" if any(file.answers is not None for file in files) else ""
    shortest, median, most, longest = np.percentile(lengths, [0, 50, 95, 100], method="inverted_cdf")
    counted = describe_preferences(files) if files[0].objective else f"{len(lengths):,} records"
    return (
        f"{counted}, {lengths.sum():,} tokens{answers}; "
        f"lengths: shortest {shortest:,}, median {median:,}, 95% up to {most:,}, longest {longest:,}"
    )
