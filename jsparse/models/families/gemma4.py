"""Gemma 4: wider heads in the blocks without a window, and by size shared keys and values or per-layer embeddings."""

import functools
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, gemma2
from jsparse.models.families.family import HubSettings, Wrapper, plain_text_config, read_gelu
from jsparse.models.families.rotary import read_by_layer_type, write_by_layer_type

_LAYERS = gemma2.LAYERS | {
    "attn.c_q": ["self_attn.q_proj"],
    "attn.c_qk": ["self_attn.q_proj", "self_attn.k_proj"],
    "scale": ["layer_scalar"],
    "layer_emb": ["embed_tokens_per_layer"],
    "layer_inputs.project": ["per_layer_model_projection"],
    "layer_inputs.norm": ["per_layer_projection_norm"],
    "branch.gate": ["per_layer_input_gate"],
    "branch.project": ["per_layer_projection"],
    "branch.norm": ["post_per_layer_input_norm"],
}
_BUFFERS = ".k_proj.weight", ".v_proj.weight", ".k_norm.weight"
"""The published models store these also for the blocks that read another's keys and values."""
_TOWERS = "vision_tower.", "audio_tower.", "embed_vision.", "embed_audio.", "vision_embedder."
_TRAITS = {"use_qk_norm": True, "use_v_norm": True, "attention_scale": 1.0, "norm_placement": "sandwich"}
_TRAITS |= {"gate_activation": "gelu", "scale_embeddings": True, "scale_blocks": True}
_ROPE = {common.FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


def read(settings: HubSettings, *, positions: int = 131072, window: int = 512, layer_input: int = 256) -> GPTConfig:
    """The arguments are defaults in Transformers."""
    common.refuse_experts(settings.take("enable_moe_block", False))
    settings.require("use_bidirectional_attention", "vision", False)
    settings.ignore("num_experts", "top_k_experts", "moe_", "expert_", "sliding_window_pattern")
    sizes = {"layers": 30, "heads": 8, "kv_heads": 4, "head_dim": 256, "width": 2304, "mlp_width": 9216}
    options = common.read_decoder(settings, vocab_size=262144, positions=positions, tied=True, **sizes)
    layers = options["n_layer"]
    types = [common.SLIDING if (layer + 1) % 6 else common.FULL for layer in range(layers)]
    # Transformers takes the window from the last block, whatever the config says.
    types = [*common.take_layer_types(settings, types, common.SLIDING)[:-1], common.FULL]
    options |= common.windows(types, settings.take("sliding_window", window))
    settings.left.setdefault("rope_parameters", _ROPE)
    options |= read_by_layer_type(settings, options, 1e6, 1e4, kinds=("default", "linear", "proportional"))
    options |= common.read_biases(settings) | _read_full_blocks(settings, options, types) | _TRAITS

    shared, doubled = settings.take("num_kv_shared_layers", 0), settings.take("use_double_wide_mlp", False)
    layer_input = settings.optional("hidden_size_per_layer_input", int, layer_input) or 0
    if settings.take("vocab_size_per_layer_input", 262144) != options["vocab_size"] and layer_input:
        raise ValueError("vocab_size_per_layer_input is not vocab_size, and jsparse needs a row there for each token")
    return GPTConfig(
        **options,
        gelu=read_gelu(settings, "hidden_activation", "gelu_pytorch_tanh"),
        logit_softcap=settings.optional("final_logit_softcapping", float),
        shared_kv_layers=shared,
        double_shared_mlp=doubled and shared > 0,
        layer_input_dim=layer_input,
    )


def _read_full_blocks(settings: HubSettings, options: dict[str, Any], types: list[str]) -> dict[str, Any]:
    """The published models have keys for the blocks without a window, and Transformers saves an entry for each."""
    keys_as_values, size = settings.take("attention_k_eq_v", False), settings.take("global_head_dim", 512)
    heads = settings.optional("num_global_key_value_heads", int)
    heads = heads if keys_as_values else None
    if (entries := settings.optional("per_layer_config", dict)) is not None:
        by_layer = {layer.lstrip("0") or "0": entry for layer, entry in entries.items() if entry}
        last = by_layer.get(str(len(types) - 1), {})
        if by_layer != {str(layer): last for layer, kind in enumerate(types) if kind == common.FULL and last}:
            raise ValueError(f"per_layer_config must be the same for every {common.FULL} layer, and name no other")
        own = HubSettings(last)
        size, heads = own.optional("head_dim", int), own.optional("num_key_value_heads", int)
        own.refuse_rest("per_layer_config settings")
    usual_size = options["head_dim"] or options["n_embd"] // max(options["n_head"], 1)
    return {
        "keys_as_values": keys_as_values,
        "full_head_dim": None if size == usual_size else size,
        "full_kv_heads": None if heads == options["n_kv_head"] else heads,
    }


def write(config: GPTConfig) -> dict[str, Any]:
    keys = common.write_decoder(config) | common.write_biases(config) | common.write_layer_types(config)
    del keys["hidden_act"]
    full = {"head_dim": config.full_head_dim or config.head_size, "num_key_value_heads": config.full_kv_heads}
    if config.full_kv_heads and not config.keys_as_values:  # The published keys cannot say that.
        keys["per_layer_config"] = {str(layer): full for layer in range(config.n_layer) if not config.window(layer)}
    return (
        keys
        | write_by_layer_type(config)
        | {
            "sliding_window": config.sliding_window or config.positions,  # Its mask is made even if no block reads it.
            "hidden_activation": "gelu" if config.gelu == "erf" else "gelu_pytorch_tanh",
            "final_logit_softcapping": config.logit_softcap and float(config.logit_softcap),
            "global_head_dim": full["head_dim"],
            "num_global_key_value_heads": config.kind(config.n_layer - 1).kv_heads,
            "attention_k_eq_v": config.keys_as_values,
            "num_kv_shared_layers": config.shared_kv_layers,
            "use_double_wide_mlp": config.double_shared_mlp,
            "hidden_size_per_layer_input": config.layer_input_dim,
            "vocab_size_per_layer_input": config.vocab_size,
        }
    )


WRAPPER = Wrapper("gemma4", "Gemma4ForConditionalGeneration", functools.partial(plain_text_config, tied=True), _TOWERS)
FAMILY = common.like_llama(
    "gemma4_text",
    "Gemma 4",
    "Gemma4ForCausalLM",
    read=read,
    write=write,
    layers=_LAYERS,
    buffers=_BUFFERS,
    wrapper=WRAPPER,
)
