"""The package's own text in a run: a sample whose loss shows what a model forgets, and chats to rehearse.

A set of one task shows a chat model only one kind of answer, and at any learning rate that teaches the task the model
gives that kind to other questions too. So a few ordinary chats are rehearsed among the data. They are model-written,
and hold only the first words of each answer and no end of turn. So they say how an ordinary answer begins, and leave
its content, length and style to the model.

All this text comes in rows like those of the run's data, so that the same compiled programs take both.
"""

import dataclasses
import importlib.resources
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jsparse.config.run import RunConfig
from jsparse.data.batches import Batch, Examples, Joined, Records, Samples, length_groups
from jsparse.data.chat.template import knows_reasoning, words_of
from jsparse.data.dataset import Dataset, load_whole
from jsparse.data.packing import Packed
from jsparse.data.records.instructions import Conversation
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.printable import Log
from jsparse.store import kept_tokens

_SAMPLE = "other_text.json"
_TRIAL_PARAGRAPHS = 8
_MOST_ROWS = 64
"""The packaged sample is cut to so many rows. It fills more only if they are very short."""
_LEAST_CHARACTERS_A_TOKEN = 3


def other_text(config: RunConfig, data: Dataset, out: Path, log: Log) -> Examples | None:
    """Return `other_data` as `evaluate` would read it, or else the packaged sample."""
    if not config.reporting.other_data:
        return _packaged_sample(config, data) or None
    model = config.model
    length = min(config.dataset.short_block_size or model.block_size, model.block_size)
    try:
        with kept_tokens.reading(config.reporting.other_data, out) as names:
            source = dataclasses.replace(config.dataset, data=names, columns=(), text_field="text", objective="sft")
            other = load_whole(source, length, data.tokenizer, vocab_size=model.vocab_size, context=model.positions)
    except ValueError as error:
        cause = str(error).partition(", or cut them")[0]  # The run's `block_size` does not cut these records.
        raise ValueError(f"`other_data`: {cause}") from None
    for note in other.notes:
        log(f"note: `other_data`: {note}")
    return other.train


def trial_rows(config: RunConfig, data: Dataset, tokens: int) -> Examples:
    """Return at most one batch for the trial step: the beginnings of eight paragraphs, with up to `tokens` in all."""
    tokenizer, batch_size, length = data.tokenizer, config.length.batch_size, _row_length(config, data)
    texts = packaged(_SAMPLE)["prose"][:_TRIAL_PARAGRAPHS]
    paragraphs = [[*tokenizer.opening, *tokenizer.encode(text)] for text in texts]
    stream = np.concatenate([ids[: tokens // _TRIAL_PARAGRAPHS + 1] for ids in paragraphs])
    rows = [row[: length + 1].tolist() for row in np.array_split(stream, min(batch_size, _TRIAL_PARAGRAPHS))]
    return Samples.from_lists(rows, length, config.model.vocab_size)


def _packaged_sample(config: RunConfig, data: Dataset) -> Examples:
    """Return model-written prose and chats, in rows like those of `data`.

    The chats are plain text unless the model has a template of its own. One that the run teaches would lower their
    loss, and hide what is forgotten.
    """
    content, tokenizer, length = packaged(_SAMPLE), data.tokenizer, _row_length(config, data)
    texts, chats = content["prose"], _chat_records(content["chats"], config, tokenizer, length)
    if chats is None:
        texts += [f"{chat['question']}\n\n{chat['answer']}" for chat in content["chats"]]
    documents = [[*tokenizer.opening, *tokenizer.encode(text)] for text in texts]
    examples: Examples = Samples.from_lists(documents, length, config.model.vocab_size)
    if chats is not None:
        examples = Joined([examples, chats])
    chosen = np.linspace(0, len(examples) - 1, min(len(examples), _MOST_ROWS)).astype(np.int64)
    return _packed_like(data.train, _Selected(examples, chosen))


def rehearsal_rows(config: RunConfig, data: Dataset) -> Examples | None:
    """Return the packaged chats in rows like those of `data`, or `None` unless a chat model is tuned on chats."""
    tokenizer, rows = data.tokenizer, length_groups(data.train)[0]
    if not (config.init.rehearsal and any(file.chat_template for file in data.files)):
        return None
    words = words_of(tokenizer.chat_template or tokenizer.plain_template)
    if knows_reasoning(words):  # These chats would teach the model to skip its reasoning.
        return None
    chats = packaged("rehearsal.json")
    text = " ".join(chat["answer"] for chat in chats)
    ids = tokenizer.encode(text)
    # A vocabulary that spells English letter by letter, or not at all, belongs to a model with no such chat to keep.
    if tokenizer.decode(ids).strip() != text or _LEAST_CHARACTERS_A_TOKEN * len(ids) > len(text):
        return None
    records = _chat_records(chats, config, tokenizer, rows.length)
    return _packed_like(rows, records) if records else None


def packaged(name: str) -> Any:
    """Return the content of one of the package's JSON files."""
    return json.loads(importlib.resources.files(__package__).joinpath(name).read_bytes())


def _chat_records(
    chats: Sequence[Mapping[str, str]], config: RunConfig, tokenizer: Tokenizer, length: int
) -> Records | None:
    """Return the chats in the template that the model came with. An answer's end of turn carries no loss.

    The result is `None` if the run writes chats in another template, or if that one refuses such plain chats.
    """
    if tokenizer.chat_template in (None, tokenizer.plain_template) or config.dataset.chat_template:
        return None
    turns = [
        [{"role": "user", "content": chat["question"]}, {"role": "assistant", "content": chat["answer"]}]
        for chat in chats
    ]
    try:
        ids, marks = zip(*(tokenizer.chat.encode(Conversation(messages, [1])) for messages in turns), strict=True)
    except ValueError:
        return None
    tokens = np.concatenate(ids)
    answers = np.where(np.isin(tokens, tokenizer.stop_ids), 0, np.concatenate(marks)).astype(np.uint8)
    return Records(tokens, np.cumsum([0, *map(len, ids)]), answers, length)


def _row_length(config: RunConfig, data: Dataset) -> int:
    """The rows of DPO hold two answers, and so may be longer than one text can be."""
    return min(data.train.length, config.model.block_size)


def _packed_like(train: Examples, examples: Examples) -> Examples:
    return Packed(examples, train.length) if isinstance(train, Packed) else examples


class _Selected:
    """The `chosen` rows of `examples`."""

    def __init__(self, examples: Examples, chosen: np.ndarray) -> None:
        self.examples, self.chosen, self.length = examples, chosen, examples.length

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def lengths(self) -> np.ndarray:
        return self.examples.lengths[self.chosen]

    def take(self, indices: ArrayLike) -> Batch:
        return self.examples.take(self.chosen[np.asarray(indices, np.int64)])
