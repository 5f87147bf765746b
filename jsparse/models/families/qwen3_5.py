"""Qwen 3.5 and 3.6: gated DeltaNet in three blocks of four, and in the fourth Qwen 3's attention with a gate."""

import functools
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings, Wrapper, plain_text_config
from jsparse.models.families.rotary import read_rotary, rope_parameters

LINEAR = "linear_attention"
_SIZES = {
    "linear_num_key_heads": "linear_key_heads",
    "linear_num_value_heads": "linear_value_heads",
    "linear_key_head_dim": "linear_key_dim",
    "linear_value_head_dim": "linear_value_dim",
    "linear_conv_kernel_dim": "linear_conv_size",
}


def read(settings: HubSettings) -> GPTConfig:
    return GPTConfig(**read_shared(settings, kv_heads=4, mlp_width=12288))


def read_shared(settings: HubSettings, **defaults: Any) -> dict[str, Any]:
    """Read what the models with experts have too."""
    options = common.read_decoder(settings, vocab_size=248320, positions=32768, heads=16, head_dim=256, **defaults)
    settings.require("attn_output_gate", True)
    settings.require("output_gate_type", "swish", "silu")
    settings.ignore("mtp_", "mlp_only_layers", "mamba_ssm_dtype")
    layers, period = options["n_layer"], settings.count("full_attention_interval", 4)
    types = [LINEAR if (layer + 1) % period else common.FULL for layer in range(layers)]
    types = common.take_layer_types(settings, types, LINEAR)
    sizes = {ours: settings.take(theirs, getattr(GPTConfig, ours)) for theirs, ours in _SIZES.items()}
    if LINEAR in types:
        options |= sizes | {"linear_attention_layers": [i for i, kind in enumerate(types) if kind == LINEAR]}
    for name in ("rope_parameters", "rope_scaling"):  # In a text, the three axes of a position are the same.
        settings.left[name] = {key: value for key, value in settings.take(name, {}).items() if "mrope_" not in key}
    options |= common.read_biases(settings) | read_rotary(settings, options, fraction=0.25)
    return options | {"use_qk_norm": True, "zero_centered_norm": True, "attention_gate": True}


def write(config: GPTConfig) -> dict[str, Any]:
    sections = [len(range(axis, config.rotary_size // 2, 3)) for axis in range(3)]
    types = [LINEAR if layer in config.linear_attention_layers else common.FULL for layer in range(config.n_layer)]
    rope = rope_parameters(config, partial=True) | {"mrope_section": sections, "mrope_interleaved": True}
    sizes = {theirs: getattr(config, ours) for theirs, ours in _SIZES.items()}
    keys = common.write_decoder(config) | common.write_biases(config) | sizes
    return keys | {"layer_types": types, "rope_parameters": rope}


def with_towers(model_type: str, architecture: str) -> Wrapper:
    text_config = functools.partial(plain_text_config, tied=False)
    return Wrapper(model_type, architecture, text_config, towers=("visual.", "mtp."))


FAMILY = common.like_llama(
    "qwen3_5_text",
    "Qwen 3.5",
    "Qwen3_5ForCausalLM",
    read=read,
    write=write,
    layers=common.LAYERS
    | {
        "attn.c_qkv": ["linear_attn.in_proj_qkv"],
        "attn.c_gate": ["linear_attn.in_proj_z"],
        "attn.steering": ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
        "attn.conv": ["linear_attn.conv1d.weight"],
        "attn.log_rate": ["linear_attn.A_log"],
        "attn.step_bias": ["linear_attn.dt_bias"],
        "attn.norm": ["linear_attn.norm"],
        "attn.c_out": ["linear_attn.out_proj"],
    },
    wrapper=with_towers("qwen3_5", "Qwen3_5ForConditionalGeneration"),
)
