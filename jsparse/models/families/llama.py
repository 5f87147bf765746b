"""Llama 1 to 3, and the models that are published under its architecture."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families.family import Family, HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary


def read(settings: HubSettings) -> GPTConfig:
    width, heads = settings.take("hidden_size", 4096), settings.take("num_attention_heads", 32)
    use_bias = settings.take("attention_bias", False)
    if settings.take("mlp_bias", False) != use_bias:
        raise ValueError("attention_bias and mlp_bias differ, and jsparse has biases in all blocks' layers or in none")
    settings.require("head_dim", width // max(heads, 1))
    settings.require("hidden_act", "silu")
    settings.require("rope_interleaved", False)
    settings.require("partial_rotary_factor", 1)
    return GPTConfig(
        vocab_size=settings.take("vocab_size", 32000),
        block_size=settings.take("max_position_embeddings", 2048),
        n_layer=settings.take("num_hidden_layers", 32),
        n_head=heads,
        n_kv_head=settings.take("num_key_value_heads", heads),
        n_embd=width,
        dropout=0,
        norm="rms",
        norm_eps=settings.take("rms_norm_eps", 1e-6),
        use_bias=use_bias,
        use_head_bias=False,
        use_swiglu=True,
        swiglu_intermediate_size=settings.take("intermediate_size", 11008),
        weight_tying=settings.take("tie_word_embeddings", False),
        use_rope=True,
        **read_rotary(settings),
    )


def write(config: GPTConfig) -> dict[str, Any]:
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
        "attention_bias": config.use_bias,
        "mlp_bias": config.use_bias,
        **write_rotary(config),
    }


FAMILY = Family(
    model_type="llama",
    name="Llama",
    architecture="LlamaForCausalLM",
    read=read,
    write=write,
    traits={"use_rope": True, "use_swiglu": True, "norm": "rms"},
    prefix="model",
    blocks="layers",
    layers={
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
    buffers=(".rotary_emb.inv_freq",),
)
