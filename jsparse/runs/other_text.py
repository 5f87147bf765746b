"""Text that a run does not train on, whose loss shows what the model forgets."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jsparse.config.run import RunConfig
from jsparse.data.batches import Examples, Joined, Samples
from jsparse.data.dataset import Dataset, load_examples
from jsparse.runs.extra_rows import Selected, chat_records, packaged, shaped_like
from jsparse.store import kept_tokens

_SAMPLE = "other_text.json"
_TRIAL_PARAGRAPHS = 8
_MOST_ROWS = 64
"""Of the packaged sample. It fills no more unless rows are very short."""


def other_text(config: RunConfig, data: Dataset, out: Path, log: Callable[[str], None]) -> Examples | None:
    """`other_data` as `evaluate` would read it, or else the packaged sample."""
    if not config.reporting.other_data:
        return _packaged_sample(config, data) or None
    model = config.model
    length = min(config.dataset.short_block_size or model.block_size, model.block_size)
    try:
        with kept_tokens.reading(config.reporting.other_data, out) as names:
            source = dataclasses.replace(config.dataset, data=names, columns=(), text_field="text")
            examples, notes = load_examples(
                source, length, data.tokenizer, vocab_size=model.vocab_size, context=model.positions
            )
    except ValueError as error:
        cause = str(error).partition(", or cut them")[0]  # The run's `block_size` does not cut these records.
        raise ValueError(f"`other_data`: {cause}") from None
    for note in notes:
        log(f"note: `other_data`: {note}")
    return examples


def trial_rows(config: RunConfig, data: Dataset, tokens: int) -> Examples:
    """At most one batch, with the beginnings of eight paragraphs: `tokens` in all, if it has the room."""
    tokenizer, batch_size, length = data.tokenizer, config.length.batch_size, data.train.length
    texts = packaged(_SAMPLE)["prose"][:_TRIAL_PARAGRAPHS]
    paragraphs = [[*tokenizer.opening, *tokenizer.encode(text)] for text in texts]
    stream = np.concatenate([ids[: tokens // _TRIAL_PARAGRAPHS + 1] for ids in paragraphs])
    rows = [row[: length + 1].tolist() for row in np.array_split(stream, min(batch_size, _TRIAL_PARAGRAPHS))]
    return Samples.from_lists(rows, length, config.model.vocab_size)


def _packaged_sample(config: RunConfig, data: Dataset) -> Examples:
    """Model-written prose and chats, in rows like those of `data`, so that one program scores both.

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
    return shaped_like(data.train, Selected(examples, chosen))
