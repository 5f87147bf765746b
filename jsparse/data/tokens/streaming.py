"""Tokenizing a text piece by piece, with the tokens that it has as a whole.

A cut is made at the end of a word, once the tokenizer has shown that what follows changes no token before it. The next
piece is encoded behind some of the text before the cut, whose tokens are then dropped: many tokenizers treat the start
of a text specially.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jsparse.data.tokenizers.loading import Tokenizer

CONTEXT = 256
MAX_UNCUT = 1_500_000  # Characters. The memory that a tokenizer takes grows with its longest word.

# Before a space if there is one. Else before a line end or punctuation, but not inside "it's".
_WORD_ENDS = (re.compile(r"\S(?= )"), re.compile(r"[^\W_](?=[^\w'])"))
_TRIES = 8


def encode_pieces(tokenizer: Tokenizer, pieces: Iterable[str], *, parse_special: bool = False) -> Iterator[np.ndarray]:
    """Arrays that join to `tokenizer.encode("".join(pieces))`, unless `MAX_UNCUT` characters pass with no word end."""
    encode = tokenizer.encode_spelled if parse_special else tokenizer.encode
    held, done = "", 0  # The first `done` tokens of `held` have been given already.
    for piece in pieces:
        start, held = len(held), held + piece
        if start >= CONTEXT and (found := _find_cut(encode, held, start)):
            cut, context_tokens = found
            yield encode(held[:cut])[done:]
            held, done = held[cut - CONTEXT :], context_tokens
        elif start > MAX_UNCUT:
            yield encode(held[:start])[done:]
            held, done = piece, 0
    yield encode(held)[done:]


def _find_cut(encode: Callable[[str], np.ndarray], text: str, start: int) -> tuple[int, int] | None:
    """A safe place to cut after `start`, and the number of tokens in the context before it."""
    for word_end in _WORD_ENDS:
        for match in itertools.islice(word_end.finditer(text, start, len(text) - CONTEXT), _TRIES):
            cut = match.end()
            before = encode(text[cut - CONTEXT : cut])
            if np.array_equal(before, encode(text[cut - CONTEXT : cut + CONTEXT])[: len(before)]):
                return cut, len(before)
    return None
