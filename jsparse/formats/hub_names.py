"""Where each of `GPT`'s parameters lies in a Hugging Face checkpoint."""

import re
from typing import NamedTuple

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


class Source(NamedTuple):
    names: list[str]
    """Without the optional prefix. Ours is these, row after row."""
    transposed: bool
    """GPT-2 stores its blocks' matrices as `[in, out]`."""


def source_of(name: str, family: str) -> Source:
    path = name.split(".")
    block, path = (f"{_BLOCKS[family]}.{path[1]}.", path[2:]) if path[0] == "blocks" else ("", path)
    layer, kind = ".".join(path[:-1]), path[-1]
    transposed = family == "gpt2" and ".c_" in layer and kind == "weight"
    return Source([f"{block}{theirs}.{kind}" for theirs in _LAYERS[family][layer]], transposed)


def without_prefix(name: str) -> str:
    return re.sub(r"^(transformer|model)\.", "", name)


def is_buffer(name: str) -> bool:
    """Old checkpoints also store GPT-2's causal mask and Llama's rotary frequencies, which follow from the settings."""
    return name.endswith((".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"))
