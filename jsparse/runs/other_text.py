"""Text that a run does not train on, whose loss shows what the model forgets."""

import dataclasses
import importlib.resources
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jsparse.config.run import RunConfig
from jsparse.data.batches import IGNORE, Batch, Examples, Joined, Records, Samples, in_order
from jsparse.data.dataset import Dataset, load_examples
from jsparse.data.packing import Packed, PackedBatch
from jsparse.data.tokenizers.loading import Tokenizer
from jsparse.runs import kept_tokens

_TRIAL_PARAGRAPHS = 8
_MOST_ROWS = 64
"""Of the packaged sample. It fills no more unless rows are very short."""


def other_text(config: RunConfig, data: Dataset, out: Path) -> Examples:
    """`other_data`, or else the packaged sample, in rows like those of `data`, so that one program scores both."""
    if not config.reporting.other_data:
        return _packaged_sample(config, data)
    try:
        with kept_tokens.reading(config.reporting.other_data, out) as names:
            source = dataclasses.replace(config.dataset, data=names, columns=(), text_field="text")
            examples, _ = load_examples(source, data.train.length, data.tokenizer, vocab_size=config.model.vocab_size)
    except ValueError as error:
        raise ValueError(f"`other_data`: {error}") from None
    return _shaped_like(data.train, _Rows(examples, np.arange(len(examples)), data.train.length))


def trial_batch(config: RunConfig, data: Dataset, tokens: int) -> Any:
    """A batch like those of `data` with the beginnings of eight paragraphs: `tokens` in all, if it has the room."""
    tokenizer, batch_size, length = data.tokenizer, config.length.batch_size, data.train.length
    paragraphs = [[*tokenizer.opening, *tokenizer.encode(text)] for text in _content()["prose"][:_TRIAL_PARAGRAPHS]]
    stream = np.concatenate([ids[: tokens // _TRIAL_PARAGRAPHS + 1] for ids in paragraphs])
    rows = [row[: length + 1].tolist() for row in np.array_split(stream, min(batch_size, _TRIAL_PARAGRAPHS))]
    batch = next(in_order(Samples.from_lists(rows, length, config.model.vocab_size), batch_size))
    return PackedBatch(*batch, np.zeros_like(batch.inputs)) if isinstance(data.train, Packed) else batch


def _content() -> dict[str, Any]:
    return json.loads(importlib.resources.files(__package__).joinpath("other_text.json").read_bytes())


def _packaged_sample(config: RunConfig, data: Dataset) -> Examples:
    """Model-written prose and chats. The chats use the model's own template, and are plain text if it has none."""
    content = _content()
    tokenizer, length, texts = data.tokenizer, data.train.length, content["prose"]
    # A template that the run teaches would lower this loss, and hide what is forgotten.
    knows_template = tokenizer.chat_template not in (None, tokenizer.plain_template)
    parts: list[Examples] = []
    if knows_template and not config.dataset.chat_template:
        parts.append(_chats(content["chats"], tokenizer, length))
    else:
        texts = texts + [f"{chat['question']}\n\n{chat['answer']}" for chat in content["chats"]]
    documents = [[*tokenizer.opening, *tokenizer.encode(text)] for text in texts]
    examples = Joined([Samples.from_lists(documents, length, config.model.vocab_size), *parts])
    chosen = np.linspace(0, len(examples) - 1, min(len(examples), _MOST_ROWS)).astype(np.int64)
    return _shaped_like(data.train, _Rows(examples, chosen, length))


def _chats(chats: list[dict[str, str]], tokenizer: Tokenizer, length: int) -> Records:
    """Only the words of the answers carry a loss."""
    pieces = []
    for chat in chats:
        pieces += [tokenizer.encode_chat([{"role": "user", "content": chat["question"]}])]
        pieces += [tokenizer.encode(chat["answer"])]
    lengths = np.array(list(map(len, pieces)))
    answers = np.repeat(np.arange(len(pieces), dtype=np.uint8) % 2, lengths)
    return Records(np.concatenate(pieces), np.append(0, np.cumsum(lengths)[1::2]), answers, length)


def _shaped_like(train: Examples, examples: Examples) -> Examples:
    return Packed(examples, train.length) if isinstance(train, Packed) else examples


class _Rows:
    """The `chosen` rows of `examples`, padded to `length`."""

    def __init__(self, examples: Examples, chosen: np.ndarray, length: int) -> None:
        self.examples, self.chosen, self.length = examples, chosen, length

    def __len__(self) -> int:
        return len(self.chosen)

    @property
    def lengths(self) -> np.ndarray:
        return self.examples.lengths[self.chosen]

    def take(self, indices: ArrayLike) -> Any:
        inputs, targets = self.examples.take(self.chosen[np.asarray(indices, np.int64)])
        padding = (0, 0), (0, self.length - self.examples.length)
        return Batch(np.pad(inputs, padding), np.pad(targets, padding, constant_values=IGNORE))
