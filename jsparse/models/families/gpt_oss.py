"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a sliding window in every other block."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def read(settings: HubSettings) -> GPTConfig:
    sizes = {"layers": 36, "heads": 64, "kv_heads": 8, "head_dim": 64, "width": 2880, "mlp_width": 2880}
    options = common.read_decoder(settings, vocab_size=201088, positions=131072, eps=1e-5, tied=False, **sizes)
    settings.require("swiglu_limit", 7)
    settings.ignore("experts_per_token", "initial_context_length")
    window = settings.optional("sliding_window", int, 128)
    options |= common.read_layer_types(settings, options["n_layer"], window, lambda layer: layer % 2 == 0)
    if not settings.left.keys() & {"rope_scaling", "rope_parameters"}:
        settings.left["rope_scaling"] = _YARN
    options |= read_rotary(settings, options, theta=150000.0) | common.read_experts(settings, 128, active=4)
    options |= {"use_bias": True, "biased_layers": "all" if settings.take("attention_bias", True) else "mlp"}
    return GPTConfig(**options, clamped_swiglu=True, attention_sinks=True)


def write(config: GPTConfig) -> dict[str, Any]:
    keys = common.write_decoder(config) | common.write_biases(config) | common.write_layer_types(config)
    keys |= write_rotary(config) | {"swiglu_limit": 7.0}
    keys["rope_scaling"] = keys["rope_scaling"] or {"rope_type": "default"}  # Null would mean YaRN.
    return keys | {"num_local_experts": config.n_experts, "num_experts_per_tok": config.active_experts}


FAMILY = common.like_llama(
    "gpt_oss",
    "gpt-oss",
    "GptOssForCausalLM",
    read=read,
    write=write,
    layers=common.LAYERS
    | {
        "attn.sinks.logits": ["self_attn.sinks"],
        "mlp.router": ["mlp.router"],
        "mlp.c_fc": ["mlp.experts.gate_up_proj"],
        "mlp.c_proj": ["mlp.experts.down_proj"],
    },
)
