"""The config keys and tensor names that Llama's descendants share."""

from collections.abc import Callable
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families.family import Family, HubSettings

FULL, SLIDING = "full_attention", "sliding_attention"
LAYERS = {
    "tok_emb": ["embed_tokens"],
    "ln_f": ["norm"],
    "lm_head": ["lm_head"],
    "ln1": ["input_layernorm"],
    "ln2": ["post_attention_layernorm"],
    "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attn.q_norm": ["self_attn.q_norm"],
    "attn.k_norm": ["self_attn.k_norm"],
    "attn.c_proj": ["self_attn.o_proj"],
    "mlp.c_fc": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.c_proj": ["mlp.down_proj"],
}

_TRAITS = {"use_rope": True, "use_swiglu": True, "norm": "rms"}


def like_llama(model_type: str, name: str, architecture: str, **fields: Any) -> Family:
    shared: dict[str, Any] = {"traits": _TRAITS, "prefix": "model", "blocks": "layers", "layers": LAYERS}
    shared["buffers"] = (".rotary_emb.inv_freq",)
    return Family(model_type, name, architecture, **shared | fields)


def read_decoder(
    settings: HubSettings,
    *,
    vocab_size: int = 32000,
    positions: int = 2048,
    layers: int = 32,
    heads: int = 32,
    kv_heads: int | None = None,
    head_dim: int | None = None,
    width: int = 4096,
    mlp_width: int = 11008,
    eps: float = 1e-6,
    tied: bool = False,
) -> dict[str, Any]:
    """The arguments are the family's defaults in Transformers."""
    width, heads = settings.take("hidden_size", width), settings.take("num_attention_heads", heads)
    head_dim = settings.optional("head_dim", int, head_dim)
    settings.require("hidden_act", "silu")
    return _TRAITS | {
        "vocab_size": settings.take("vocab_size", vocab_size),
        "block_size": settings.take("max_position_embeddings", positions),
        "n_layer": settings.take("num_hidden_layers", layers),
        "n_head": heads,
        "n_kv_head": settings.optional("num_key_value_heads", int, kv_heads) or heads,
        "head_dim": None if head_dim and head_dim * heads == width else head_dim,
        "n_embd": width,
        "swiglu_intermediate_size": settings.take("intermediate_size", mlp_width),
        "norm_eps": settings.take("rms_norm_eps", eps),
        "weight_tying": settings.take("tie_word_embeddings", tied),
        "dropout": 0,
        "use_bias": False,
        "use_head_bias": False,
    }


def write_decoder(config: GPTConfig) -> dict[str, Any]:
    return {
        "max_position_embeddings": config.positions,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.kv_heads,
        "hidden_size": config.n_embd,
        "head_dim": config.head_size,
        "intermediate_size": config.mlp_width,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
    }


def refuse_experts(has_experts: Any) -> None:
    if has_experts:
        raise ValueError(
            "it is a mixture of experts, and jsparse has only those of Qwen 3, Qwen 3.5 and gpt-oss; "
            "use a dense model of the family"
        )


def read_experts(settings: HubSettings, count: int, active: int) -> dict[str, Any]:
    """The arguments are the family's defaults. Transformers takes either name for the number of experts."""
    settings.ignore("router_aux_loss_coef")
    count = settings.count("num_local_experts", settings.count("num_experts", count))
    return {"n_experts": count, "active_experts": settings.count("num_experts_per_tok", active)}


def read_biases(settings: HubSettings, *, mlp: bool = False) -> dict[str, Any]:
    """`mlp` is whether the family has `mlp_bias` beside `attention_bias`."""
    attention, mlp = settings.take("attention_bias", False), mlp and settings.take("mlp_bias", False)
    return {
        "use_bias": attention or mlp,
        "biased_layers": "all" if attention == mlp else "mlp" if mlp else "attention",
    }


def write_biases(config: GPTConfig, *, mlp: bool = False) -> dict[str, Any]:
    return {"attention_bias": config.has_bias("qkv")} | ({"mlp_bias": config.has_bias("mlp")} if mlp else {})


def take_layer_types(settings: HubSettings, default: list[str], other: str) -> list[str]:
    """Take the type of each block, which is full attention or the family's `other`."""
    types, layers = settings.take("layer_types", default), len(default)
    if len(types) != layers or not all(kind in (FULL, other) for kind in types):
        raise ValueError(f"layer_types is {types!r:.80}, and jsparse needs {FULL} or {other} for each of {layers}")
    return types


def read_layer_types(
    settings: HubSettings, layers: int, window: int | None, slides: Callable[[int], bool]
) -> dict[str, Any]:
    """`slides(layer)` is the family's rule for a config without `layer_types`."""
    types = take_layer_types(settings, [SLIDING if window and slides(i) else FULL for i in range(layers)], SLIDING)
    return windows(types, window)


def windows(types: list[str], window: int | None) -> dict[str, Any]:
    if SLIDING not in types:
        return {}
    if window is None:
        raise ValueError(f"layer_types has {SLIDING}, and no sliding_window is in use")
    return {"sliding_window": window, "full_attention_layers": [i for i, kind in enumerate(types) if kind == FULL]}


def write_layer_types(config: GPTConfig) -> dict[str, Any]:
    types = [SLIDING if config.window(layer) else FULL for layer in range(config.n_layer)]
    return {"layer_types": types, "sliding_window": config.sliding_window}
