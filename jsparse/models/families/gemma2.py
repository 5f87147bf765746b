"""Gemma 2: norms on both sides of each branch, GeGLU, soft caps, and a sliding window in every other block."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings, read_gelu
from jsparse.models.families.rotary import read_rotary, write_rotary

LAYERS = common.LAYERS | {
    "post_ln1": ["post_attention_layernorm"],
    "ln2": ["pre_feedforward_layernorm"],
    "post_ln2": ["post_feedforward_layernorm"],
}


def read_shared(settings: HubSettings, *, period: int, **defaults: Any) -> dict[str, Any]:
    """Read what Gemma 3 has too. The last block of every `period` has no window."""
    settings.left.pop("hidden_act", None)  # Transformers reads only hidden_activation.
    settings.require("use_bidirectional_attention", False)
    options = common.read_decoder(
        settings, layers=26, heads=8, kv_heads=4, head_dim=256, width=2304, mlp_width=9216, tied=True, **defaults
    )
    window = settings.optional("sliding_window", int, 4096)
    options |= common.read_layer_types(settings, options["n_layer"], window, lambda layer: (layer + 1) % period > 0)
    return (
        options
        | common.read_biases(settings)
        | {
            "gate_activation": "gelu",
            "gelu": read_gelu(settings, "hidden_activation", "gelu_pytorch_tanh"),
            "attention_scale": settings.count("query_pre_attn_scalar", 256) ** -0.5,
            "norm_placement": "sandwich",
            "zero_centered_norm": True,
            "scale_embeddings": True,
        }
    )


def write_shared(config: GPTConfig) -> dict[str, Any]:
    keys = common.write_decoder(config) | common.write_biases(config) | common.write_layer_types(config)
    del keys["hidden_act"]
    return keys | {
        "sliding_window": config.sliding_window or config.positions,  # Its mask is made even if no block reads it.
        "hidden_activation": "gelu" if config.gelu == "erf" else "gelu_pytorch_tanh",
        "query_pre_attn_scalar": round(config.attention_scale**-2) if config.attention_scale else config.head_size,
        "final_logit_softcapping": config.logit_softcap and float(config.logit_softcap),
        "attn_logit_softcapping": config.attention_softcap and float(config.attention_softcap),
    }


def read(settings: HubSettings) -> GPTConfig:
    options = read_shared(settings, period=2, vocab_size=256000, positions=8192)
    return GPTConfig(
        **options | read_rotary(settings, options),
        attention_softcap=settings.optional("attn_logit_softcapping", float, 50.0),
        logit_softcap=settings.optional("final_logit_softcapping", float, 30.0),
    )


def write(config: GPTConfig) -> dict[str, Any]:
    return write_shared(config) | write_rotary(config)


FAMILY = common.like_llama("gemma2", "Gemma 2", "Gemma2ForCausalLM", read=read, write=write, layers=LAYERS)
