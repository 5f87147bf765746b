"""Rehearsal: a few ordinary chats among the data, so that a narrow task does not become the answer to everything.

A set of one task shows a chat model only one kind of answer, and at any rate that teaches it the model gives that kind
to other questions too. The packaged chats are model-written. They hold only the first words of each answer, and no end
of turn, so they say how an ordinary answer begins and leave its content, length and style to the model.
"""

import functools
import math

import numpy as np

from jsparse.config.run import RunConfig
from jsparse.data.batches import ALL_ROWS, Batch, Examples, Joined, LengthGroups, ShuffledEpochs, length_groups
from jsparse.data.chat.template import knows_reasoning, words_of
from jsparse.data.dataset import Dataset
from jsparse.runs.extra_rows import Selected, chat_records, packaged, shaped_like

_LEAST_CHARACTERS_A_TOKEN = 3


def rehearsal_rows(config: RunConfig, data: Dataset) -> Examples | None:
    """The packaged chats in rows like those of `data`, or `None` unless a chat model is tuned on chats."""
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
    records = chat_records(chats, config, tokenizer, rows.length)
    return shaped_like(rows, records) if records else None


class RehearsedEpochs:
    """A `BatchSource` that adds to each epoch `share` as many rows of `chats` as `train` has, or else all of them.

    Each epoch takes the next ones.
    """

    def __init__(self, train: Examples, chats: Examples, share: float, batch_size: int, seed: int) -> None:
        shortest, *longer = length_groups(train)
        self.added = min(math.ceil(share * len(train)), len(chats))

        @functools.lru_cache(1)
        def of_epoch(epoch: int) -> ShuffledEpochs:
            chosen = (epoch * self.added + np.arange(self.added)) % len(chats)
            mixed: Examples = Joined([shortest, Selected(chats, chosen)])
            if isinstance(train, LengthGroups):
                mixed = LengthGroups([mixed, *longer], train.budget)
            return ShuffledEpochs(mixed, batch_size, seed)

        self._of_epoch, self.steps_per_epoch = of_epoch, of_epoch(0).steps_per_epoch

    def __call__(self, step: int, rows: slice = ALL_ROWS) -> Batch:
        return self._of_epoch(int(step) // self.steps_per_epoch)(step, rows)
