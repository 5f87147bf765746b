"""Text that a run does not train on, whose loss shows what the model forgets."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jsparse.config.run import RunConfig
from jsparse.data.batches import Examples, Joined, Samples, in_order
from jsparse.data.dataset import Dataset, load_examples
from jsparse.data.packing import Packed, PackedBatch
from jsparse.runs import kept_tokens
from jsparse.runs.extra_rows import Selected, chat_records, packaged, shaped_like

_SAMPLE = "other_text.json"
_TRIAL_PARAGRAPHS = 8
_MOST_ROWS = 64
"""Of the packaged sample. It fills no more unless rows are very short."""


def other_text(config: RunConfig, data: Dataset, out: Path) -> Examples | None:
    """`other_data`, or else the packaged sample, in rows like those of `data`, so that one program scores both."""
    if not config.reporting.other_data:
        return _packaged_sample(config, data) or None
    try:
        with kept_tokens.reading(config.reporting.other_data, out) as names:
            source = dataclasses.replace(config.dataset, data=names, columns=(), text_field="text")
            examples, _ = load_examples(source, data.train.length, data.tokenizer, vocab_size=config.model.vocab_size)
    except ValueError as error:
        raise ValueError(f"`other_data`: {error}") from None
    return shaped_like(data.train, Selected(examples, np.arange(len(examples)), data.train.length))


def trial_batch(config: RunConfig, data: Dataset, tokens: int) -> Any:
    """A batch like those of `data` with the beginnings of eight paragraphs: `tokens` in all, if it has the room."""
    tokenizer, batch_size, length = data.tokenizer, config.length.batch_size, data.train.length
    texts = packaged(_SAMPLE)["prose"][:_TRIAL_PARAGRAPHS]
    paragraphs = [[*tokenizer.opening, *tokenizer.encode(text)] for text in texts]
    stream = np.concatenate([ids[: tokens // _TRIAL_PARAGRAPHS + 1] for ids in paragraphs])
    rows = [row[: length + 1].tolist() for row in np.array_split(stream, min(batch_size, _TRIAL_PARAGRAPHS))]
    batch = next(in_order(Samples.from_lists(rows, length, config.model.vocab_size), batch_size), None)
    if batch is None:
        return None
    return PackedBatch(*batch, np.zeros_like(batch.inputs)) if isinstance(data.train, Packed) else batch


def _packaged_sample(config: RunConfig, data: Dataset) -> Examples:
    """Model-written prose and chats.

    The chats are plain text unless the model has a template of its own. One that the run teaches would lower their
    loss, and hide what is forgotten.
    """
    content, tokenizer, length = packaged(_SAMPLE), data.tokenizer, data.train.length
    texts, chats = content["prose"], chat_records(content["chats"], config, tokenizer, length)
    if chats is None:
        texts += [f"{chat['question']}\n\n{chat['answer']}" for chat in content["chats"]]
    documents = [[*tokenizer.opening, *tokenizer.encode(text)] for text in texts]
    examples: Examples = Samples.from_lists(documents, length, config.model.vocab_size)
    if chats is not None:
        examples = Joined([examples, chats])
    chosen = np.linspace(0, len(examples) - 1, min(len(examples), _MOST_ROWS)).astype(np.int64)
    return shaped_like(data.train, Selected(examples, chosen, length))
