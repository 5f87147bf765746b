"""GPT-2."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families.family import Family, HubSettings, read_gelu

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


def read(settings: HubSettings) -> GPTConfig:
    settings.left |= {own: settings.left.pop(alias) for alias, own in _ALIASES.items() if alias in settings.left}
    width = settings.take("n_embd", 768)
    settings.require("n_inner", 4 * width)
    settings.require("scale_attn_weights", True)
    settings.require("scale_attn_by_inverse_layer_idx", False)
    settings.require("add_cross_attention", False)
    return GPTConfig(
        vocab_size=settings.take("vocab_size", 50257),
        block_size=settings.take("n_positions", 1024),
        n_layer=settings.take("n_layer", 12),
        n_head=settings.take("n_head", 12),
        n_embd=width,
        dropout=0,
        norm_eps=settings.take("layer_norm_epsilon", 1e-5),
        gelu=read_gelu(settings, "activation_function", "gelu_new"),
        use_head_bias=False,
        weight_tying=settings.take("tie_word_embeddings", True),
    )


def write(config: GPTConfig) -> dict[str, Any]:
    return {
        "n_positions": config.positions,
        "n_ctx": config.positions,  # llama.cpp reads this older name.
        "n_layer": config.n_layer,
        "n_head": config.n_head,
        "n_embd": config.n_embd,
        "layer_norm_epsilon": config.norm_eps,
        "activation_function": "gelu" if config.gelu == "erf" else "gelu_new",
    }


FAMILY = Family(
    model_type="gpt2",
    name="GPT-2",
    architecture="GPT2LMHeadModel",
    read=read,
    write=write,
    traits={"use_rope": False, "use_swiglu": False, "norm": "layer"},
    prefix="transformer",
    blocks="h",
    layers={
        "tok_emb": ["wte"],
        "pos_emb": ["wpe"],
        "ln_f": ["ln_f"],
        "lm_head": ["lm_head"],
        "ln1": ["ln_1"],
        "ln2": ["ln_2"],
        **{name: [name] for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")},
    },
    buffers=(".attn.bias", ".attn.masked_bias"),
    transposed=True,
)
