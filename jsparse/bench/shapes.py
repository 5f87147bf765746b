"""The model shapes that benchmarks run at."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from jsparse.config.model import BLOCK_LISTS, GPTConfig
from jsparse.data.tokenizers.hub_tokenizer import read_json
from jsparse.io.hub_config import parse_config
from jsparse.io.hub_model import HubModel


class Shape(NamedTuple):
    model: GPTConfig
    batch_size: int
    target_share: float = 1.0
    """The share of the tokens that carry a loss."""
    record_tokens: int | None = None
    """If given, the rows are packed with equal records of at most this length."""
    short: bool = False
    """Whether the step is that of a short run, which holds a deep model's blocks in stacks."""

    def with_rows_of(self, tokens: int | None) -> "Shape":
        """Return the shape with rows of so many `tokens`, if that is given."""
        length = tokens or self.model.block_size
        positions = None if length > self.model.positions else self.model.max_positions
        return self._replace(model=dataclasses.replace(self.model, block_size=length, max_positions=positions))

    def with_layers(self, layers: int | None) -> "Shape":
        """Return the shape with only its first `layers` blocks, if that is given."""
        model, count = self.model, layers or self.model.n_layer
        if count > model.n_layer:
            raise ValueError(f"`layers` is {count}, and the model has only {model.n_layer}")
        lists: dict[str, Any] = {
            name: tuple(n for n in getattr(model, name) if n < count) for name in BLOCK_LISTS.split()
        }
        shared = max(model.shared_kv_layers - (model.n_layer - count), 0)
        lists |= {"shared_kv_layers": shared, "double_shared_mlp": model.double_shared_mlp and shared > 0}
        return self._replace(model=dataclasses.replace(model, n_layer=count, **lists))


def _shape(layers: int, heads: int, width: int, batch: int, sequence: int, vocab_size: int = 50257) -> Shape:
    return Shape(GPTConfig(vocab_size, sequence, layers, heads, width, dropout=0), batch)


def _llama(
    layers: int, heads: int, width: int, mlp_width: int, batch: int, sequence: int, vocab_size: int, **changes: Any
) -> Shape:
    family: dict[str, Any] = {"norm": "rms", "use_rope": True, "use_bias": False, "weight_tying": True, "dropout": 0}
    sizes: dict[str, Any] = {"n_kv_head": heads // 4, "use_swiglu": True, "swiglu_intermediate_size": mlp_width}
    return Shape(GPTConfig(vocab_size, sequence, layers, heads, width, **family | sizes | changes), batch)


def _of_family(config: GPTConfig) -> Shape:
    """Return a shape of 8 rows of 1024 tokens, or of the model's context if that is shorter."""
    return Shape(dataclasses.replace(config, block_size=min(config.positions, 1024), max_positions=config.positions), 8)


def _published(model_type: str, layers: int, heads: int, kv_heads: int, width: int, **keys: Any) -> Shape:
    sizes = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    keys = {"model_type": model_type, "hidden_size": width, "tie_word_embeddings": True} | keys
    return _of_family(parse_config(sizes | keys)[1])


def shape_of(config: str) -> Shape:
    """Return the shape of a `config.json`, a folder with one, or a name on the hub. No weight is read."""
    path = Path(config).expanduser()
    if not path.is_file():
        return _of_family(HubModel(config).config)
    try:
        return _of_family(parse_config(read_json(path))[1])
    except ValueError as error:
        raise ValueError(f"{config}: {error}") from None


SHAPES = {
    "tiny": _shape(1, 2, 128, 2, 32, vocab_size=256),
    "shakespeare": _shape(6, 8, 512, 8, 256),
    "bytes": _shape(4, 16, 1024, 4, 256, vocab_size=257),
    "medium": _shape(12, 16, 1024, 16, 512),
    "gpt2": _shape(12, 12, 768, 16, 1024),
    "wide": _shape(12, 16, 2048, 8, 1024),
}

_UNTIED = {"weight_tying": False, "use_head_bias": False}
_OWN_HEAD = {"tie_word_embeddings": False}
_E2B: dict[str, Any] = {"intermediate_size": 6144, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
_E2B |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "final_logit_softcapping": 30.0}
LLAMAS = {
    "llama-tiny": _llama(1, 4, 256, 128, 2, 16, 256),
    "llama-1b": _llama(16, 32, 2048, 8192, 8, 1024, 128256),
    "llama-8b": _llama(32, 32, 4096, 14336, 4, 1024, 128256),
    "llama-8b-untied": _llama(32, 32, 4096, 14336, 2, 1024, 128256, **_UNTIED),
    "llama-32b": _llama(64, 40, 5120, 25600, 2, 1024, 128256, n_kv_head=8, **_UNTIED),
    "llama-70b": _llama(80, 64, 8192, 28672, 1, 1024, 128256, n_kv_head=8, **_UNTIED),
    "qwen3-1.7b": _published("qwen3", 28, 16, 8, 2048, intermediate_size=6144),
    "gemma3-1b": _published(
        "gemma3_text", 26, 4, 1, 1152, intermediate_size=6912, vocab_size=262144, sliding_window=512
    ),
    "qwen3.5-2b": _published("qwen3_5_text", 24, 8, 2, 2048, intermediate_size=6144, linear_num_value_heads=16),
    "gemma4-e2b": _published("gemma4_text", 35, 8, 1, 1536, **_E2B),
    "qwen3-30b-a3b": _published("qwen3_moe", 48, 32, 4, 2048, head_dim=128, norm_topk_prob=True, **_OWN_HEAD),
    "qwen3.5-35b-a3b": _published("qwen3_5_moe_text", 40, 16, 2, 2048, **_OWN_HEAD),
    "gpt-oss-20b": _published("gpt_oss", 24, 64, 8, 2880, num_local_experts=32, **_OWN_HEAD),
}
