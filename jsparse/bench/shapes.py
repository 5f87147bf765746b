"""The model shapes that benchmarks run at."""

from typing import NamedTuple

from jsparse.models.config import GPTConfig


class Shape(NamedTuple):
    model: GPTConfig
    batch_size: int


def _shape(layers: int, heads: int, width: int, batch: int, sequence: int, vocab_size: int = 50257) -> Shape:
    return Shape(GPTConfig(vocab_size, sequence, layers, heads, width, dropout=0), batch)


SHAPES = {
    "tiny": _shape(1, 2, 128, 2, 32, vocab_size=256),
    "shakespeare": _shape(6, 8, 512, 8, 256),
    "gpt2": _shape(12, 12, 768, 16, 1024),
    "wide": _shape(12, 16, 2048, 8, 1024),
    "7b": _shape(32, 32, 4096, 4, 2048),
}
