"""Text from the package in rows like those of a run's data, so that the same programs take both."""

import importlib.resources
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jsparse.config.run import RunConfig
from jsparse.data.batches import Examples, Records
from jsparse.data.packing import Packed
from jsparse.data.records.instructions import Conversation
from jsparse.data.tokenizers.loading import Tokenizer


def packaged(name: str) -> Any:
    """The content of one of the package's JSON files."""
    return json.loads(importlib.resources.files(__package__).joinpath(name).read_bytes())


def chat_records(
    chats: Sequence[Mapping[str, str]], config: RunConfig, tokenizer: Tokenizer, length: int
) -> Records | None:
    """Questions and answers in the template that the model came with. An answer's end of turn carries no loss.

    It gives `None` if the run writes chats in another template, or if that one refuses such plain chats.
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


def shaped_like(train: Examples, examples: Examples) -> Examples:
    return Packed(examples, train.length) if isinstance(train, Packed) else examples


class Selected:
    """The `chosen` rows of `examples`."""

    def __init__(self, examples: Examples, chosen: np.ndarray) -> None:
        self.examples, self.chosen, self.length = examples, chosen, examples.length

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def lengths(self) -> np.ndarray:
        return self.examples.lengths[self.chosen]

    def take(self, indices: ArrayLike) -> Any:
        return self.examples.take(self.chosen[np.asarray(indices, np.int64)])
