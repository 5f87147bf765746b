"""Tiny Shakespeare as tokens, split 90/10, with a stand-in for machines that are offline."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jsparse.data import downloads
from jsparse.data.dataset import read_documents
from jsparse.data.sources import paths
from jsparse.data.tokenizers.loading import ByteTokenizer, Tokenizer, load_tokenizer

FILE = "tinyshakespeare.txt"
URL = "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"
TITLE = "Tiny Shakespeare"
STAND_IN = "Python's help topics"
TRAIN_SHARE = 0.9


@dataclass(frozen=True)
class Corpus:
    """One text as tokens. `fallback` is true if a stand-in took the place of a text or tokenizer to be downloaded."""

    train: np.ndarray  # int32 [n]
    validation: np.ndarray  # int32 [m]
    tokenizer: Tokenizer
    description: str
    fallback: bool


def load_shakespeare(
    data: Path | None, block_size: int, *, tokenizer: str | None = None, encoding: str | None = None
) -> Corpus:
    """Tokenize `data`, or else Tiny Shakespeare from `$JSPARSE_DATA_DIR`, the cache or a download.

    Offline, Python's own help topics stand in for the text and bytes for the tokenizer, unless the caller named one.
    """
    documents, title = find_documents(data, encoding)
    lacking = [TITLE] if title == STAND_IN else []
    try:
        chosen = load_tokenizer(tokenizer or "gpt2")
    except downloads.Unavailable:
        if tokenizer:
            raise
        chosen = ByteTokenizer()
        lacking.append("GPT-2's tokenizer")

    parts = [part for text in documents for part in (chosen.separator, chosen.opening, chosen.encode(text))]
    tokens = np.concatenate(parts[1:])
    train, validation = np.split(tokens, [int(TRAIN_SHARE * len(tokens))])
    shortest = min(len(train), len(validation))
    if shortest <= block_size:
        mend = f"lower `block_size` to {shortest - 1} or give" if shortest > 1 else "give"
        raise ValueError(
            f"{title} splits into {len(train):,} training and {len(validation):,} validation tokens, "
            f"and `block_size` {block_size} needs {block_size + 1} in each; {mend} a longer text with `data`"
        )
    description = f"{title}, {chosen.name} tokenizer: {len(train):,} training and {len(validation):,} validation tokens"
    if lacking:
        description += f" (a stand-in: {' and '.join(lacking)} could not be downloaded)"
    return Corpus(train, validation, chosen, description, fallback=bool(lacking))


def find_documents(data: Path | None, encoding: str | None = None) -> tuple[list[str], str]:
    """Return the documents that `load_shakespeare` takes, and their title."""
    if data:
        return _read(data, encoding), str(data)
    if local := downloads.local_copy(FILE):
        return _read(local, encoding), TITLE
    try:
        return [downloads.fetch(FILE, SHA256, [URL]).decode()], TITLE
    except downloads.Unavailable:
        from pydoc_data.topics import topics

        return ["\n".join(topics.values())], STAND_IN


def _read(path: Path, encoding: str | None) -> list[str]:
    documents = [text for found in paths.expand([path]) for text in read_documents(found, encoding=encoding)]
    if not documents:
        raise ValueError(f"{path} is empty; give `data` a file that holds text")
    return documents
