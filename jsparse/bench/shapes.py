"""The model shapes that benchmarks run at."""

from typing import Any, NamedTuple

from jsparse.config.model import GPTConfig


class Shape(NamedTuple):
    model: GPTConfig
    batch_size: int
    length: int | None = None
    """The tokens in a row, if fewer than the model's context."""
    max_segments: int | None = None
    """In a row, if rows are packed."""


def _shape(layers: int, heads: int, width: int, batch: int, sequence: int, vocab_size: int = 50257) -> Shape:
    return Shape(GPTConfig(vocab_size, sequence, layers, heads, width, dropout=0), batch)


def _llama(
    layers: int, heads: int, width: int, mlp_width: int, batch: int, sequence: int, vocab_size: int, **changes: Any
) -> Shape:
    family: dict[str, Any] = {"norm": "rms", "use_rope": True, "use_bias": False, "weight_tying": True, "dropout": 0}
    sizes: dict[str, Any] = {"n_kv_head": heads // 4, "use_swiglu": True, "swiglu_intermediate_size": mlp_width}
    return Shape(GPTConfig(vocab_size, sequence, layers, heads, width, **family | sizes | changes), batch)


SHAPES = {
    "tiny": _shape(1, 2, 128, 2, 32, vocab_size=256),
    "shakespeare": _shape(6, 8, 512, 8, 256),
    "bytes": _shape(4, 16, 1024, 4, 256, vocab_size=257),
    "medium": _shape(12, 16, 1024, 16, 512),
    "gpt2": _shape(12, 12, 768, 16, 1024),
    "wide": _shape(12, 16, 2048, 8, 1024),
    "7b": _shape(32, 32, 4096, 4, 2048),
}

LLAMAS = {
    "llama-tiny": _llama(1, 4, 256, 128, 2, 16, 256),
    "llama-1b": _llama(16, 32, 2048, 8192, 8, 1024, 128256),
    "llama-8b": _llama(32, 32, 4096, 14336, 4, 1024, 128256),
    "llama-8b-untied": _llama(32, 32, 4096, 14336, 2, 1024, 128256, weight_tying=False),
    "llama-32b": _llama(64, 40, 5120, 25600, 2, 1024, 128256, weight_tying=False, n_kv_head=8),
}
