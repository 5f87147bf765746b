"""The Hugging Face model families that the one decoder reproduces. This needs no JAX."""

from jsparse.models.families import (
    gemma2,
    gemma3,
    gemma4,
    gemma4_unified,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    granite4,
    llama,
    ministral3,
    mistral,
    olmo2,
    olmo3,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    smollm3,
)

_MODULES = (
    *(gpt2, llama, mistral, qwen2, qwen3, smollm3, phi3, olmo2, gemma2, gemma3, gpt_neox),
    *(granite, granite4, olmo3, ministral3, qwen3_5, gemma4, gemma4_unified),
    *(qwen3_moe, qwen3_5_moe, gpt_oss),
)
FAMILIES = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}
"""A model that several of them can hold is exported as the first, unless its `model_type` names another."""
