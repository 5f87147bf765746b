"""Where each of `GPT`'s parameters lies in a Hugging Face checkpoint."""

import itertools
import re
from typing import NamedTuple

import numpy as np

from jsparse.config.model import GPTConfig

_LAYERS = {
    "gpt2": {
        "tok_emb": ["wte"],
        "pos_emb": ["wpe"],
        "ln_f": ["ln_f"],
        "lm_head": ["lm_head"],
        "ln1": ["ln_1"],
        "ln2": ["ln_2"],
        **{name: [name] for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")},
    },
    "llama": {
        "tok_emb": ["embed_tokens"],
        "ln_f": ["norm"],
        "lm_head": ["lm_head"],
        "ln1": ["input_layernorm"],
        "ln2": ["post_attention_layernorm"],
        "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.c_proj": ["self_attn.o_proj"],
        "mlp.c_fc": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.c_proj": ["mlp.down_proj"],
    },
}
_BLOCKS = {"gpt2": "h", "llama": "layers"}
_PREFIXES = {"gpt2": "transformer", "llama": "model"}


class Source(NamedTuple):
    names: list[str]
    """Without the optional prefix. Ours is these, row after row."""
    starts: list[int]
    """The row of ours at which each but the first begins."""
    transposed: bool
    """GPT-2 stores its blocks' matrices as `[in, out]`."""

    def shapes(self, ours: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        shapes = [(stop - start, *ours[1:]) for start, stop in itertools.pairwise([0, *self.starts, ours[0]])]
        return {name: shape[::-1] if self.transposed else shape for name, shape in zip(self.names, shapes, strict=True)}

    def joined(self, pieces: list[np.ndarray]) -> np.ndarray:
        if len({piece.dtype for piece in pieces}) > 1:
            pieces = [piece.astype(np.float32) for piece in pieces]
        whole = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        return np.ascontiguousarray(whole.T) if self.transposed else whole

    def pieces(self, ours: np.ndarray) -> dict[str, np.ndarray]:
        pieces = [np.ascontiguousarray(ours.T)] if self.transposed else np.split(ours, self.starts)
        return dict(zip(self.names, pieces, strict=True))


def source_of(name: str, family: str, config: GPTConfig) -> Source:
    path = name.split(".")
    block, path = (f"{_BLOCKS[family]}.{path[1]}.", path[2:]) if path[0] == "blocks" else ("", path)
    layer, kind = ".".join(path[:-1]), path[-1]
    names = [f"{block}{theirs}.{kind}" for theirs in _LAYERS[family][layer]]
    queries, keys = config.n_embd, config.kv_heads * config.head_size
    starts = [] if len(names) == 1 else [config.mlp_width] if layer == "mlp.c_fc" else [queries, queries + keys]
    return Source(names, starts, transposed=family == "gpt2" and ".c_" in layer and kind == "weight")


def with_prefix(name: str, family: str) -> str:
    return name if name.startswith("lm_head.") else f"{_PREFIXES[family]}.{name}"


def without_prefix(name: str) -> str:
    return re.sub(r"^(transformer|model)\.", "", name)


def is_buffer(name: str) -> bool:
    """Old checkpoints also store GPT-2's causal mask and Llama's rotary frequencies, which follow from the settings."""
    return name.endswith((".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"))
