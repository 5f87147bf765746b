"""GPT-NeoX and Pythia: GPT-2 with partial rotary positions, and the MLP beside the attention."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families.family import Family, HubSettings, read_gelu
from jsparse.models.families.rotary import read_rotary, write_rotary


def read(settings: HubSettings) -> GPTConfig:
    settings.left.pop("is_decoder", None)  # It is causal either way.
    width, mlp_width = settings.take("hidden_size", 6144), settings.take("intermediate_size", 24576)
    options: dict[str, Any] = {
        "vocab_size": settings.take("vocab_size", 50432),
        "block_size": settings.take("max_position_embeddings", 2048),
        "n_layer": settings.take("num_hidden_layers", 44),
        "n_head": settings.take("num_attention_heads", 64),
        "n_embd": width,
        "intermediate_size": None if mlp_width == 4 * width else mlp_width,
        "norm_eps": settings.take("layer_norm_eps", 1e-5),
        "gelu": read_gelu(settings, "hidden_act", "gelu"),
        "parallel_residual": settings.take("use_parallel_residual", True),
        "biased_layers": "all" if settings.take("attention_bias", True) else "mlp",
        "weight_tying": settings.take("tie_word_embeddings", False),
    }
    settings.left |= {
        "rope_theta": settings.take("rotary_emb_base", 1e4),
        "partial_rotary_factor": settings.take("rotary_pct", 0.25),
    }
    options |= read_rotary(settings, options, fraction=0.25)
    return GPTConfig(**options, use_rope=True, use_head_bias=False, dropout=0)


def write(config: GPTConfig) -> dict[str, Any]:
    rotary = write_rotary(config, partial=True)
    older = {"rotary_emb_base": rotary.pop("rope_theta"), "rotary_pct": rotary.pop("partial_rotary_factor")}
    return (
        rotary
        | older
        | {
            "max_position_embeddings": config.positions,
            "num_hidden_layers": config.n_layer,
            "num_attention_heads": config.n_head,
            "hidden_size": config.n_embd,
            "intermediate_size": config.mlp_width,
            "layer_norm_eps": config.norm_eps,
            "hidden_act": "gelu" if config.gelu == "erf" else "gelu_new",
            "use_parallel_residual": config.parallel_residual,
            "attention_bias": config.has_bias("qkv"),
        }
    )


FAMILY = Family(
    model_type="gpt_neox",
    name="GPT-NeoX",
    architecture="GPTNeoXForCausalLM",
    read=read,
    write=write,
    traits={"use_rope": True, "use_swiglu": False, "norm": "layer"},
    prefix="gpt_neox",
    blocks="layers",
    layers={
        "tok_emb": ["embed_in"],
        "ln_f": ["final_layer_norm"],
        "lm_head": ["embed_out"],
        "ln1": ["input_layernorm"],
        "ln2": ["post_attention_layernorm"],
        "attn.c_attn": ["attention.query_key_value"],
        "attn.c_proj": ["attention.dense"],
        "mlp.c_fc": ["mlp.dense_h_to_4h"],
        "mlp.c_proj": ["mlp.dense_4h_to_h"],
    },
    buffers=(".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq"),
    qkv_by_head=True,
)
