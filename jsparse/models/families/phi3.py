"""Phi-3, Phi-3.5 and Phi-4-mini: Mistral with fused matrices, partial rotary positions and LongRoPE."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary

_ORIGINAL = "original_max_position_embeddings"


def read(settings: HubSettings) -> GPTConfig:
    settings.left.pop("auto_map", None)  # The published models name code that Transformers has since taken in.
    for name in ("attention_bias", "mlp_bias", "lm_head_bias"):
        settings.require(name, False)
    settings.left.setdefault(_ORIGINAL, 4096)
    options = common.read_decoder(settings, vocab_size=32064, positions=4096, width=3072, mlp_width=8192, eps=1e-5)
    types = {"default": "default"} | dict.fromkeys(("longrope", "su", "yarn"), "longrope")
    options |= read_rotary(settings, options, fraction=1.0, types=types)
    return GPTConfig(**options, sliding_window=settings.optional("sliding_window", int))


def write(config: GPTConfig) -> dict[str, Any]:
    rotary = write_rotary(config, partial=True)
    rotary[_ORIGINAL] = config.rope_original_positions or config.positions
    if config.rope_scaling == "longrope":
        # Transformers 4 takes exactly the type and the two lists. Both versions work out the rest from the contexts.
        implied = "rope_type", "factor", _ORIGINAL
        rotary["rope_scaling"] = {key: value for key, value in rotary["rope_scaling"].items() if key not in implied}
    return common.write_decoder(config) | rotary | {"sliding_window": config.sliding_window}


FAMILY = common.like_llama(
    "phi3",
    "Phi-3",
    "Phi3ForCausalLM",
    read=read,
    write=write,
    layers=common.LAYERS | {"attn.c_attn": ["self_attn.qkv_proj"], "mlp.c_fc": ["mlp.gate_up_proj"]},
)
