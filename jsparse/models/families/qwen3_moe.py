"""Qwen 3 with a mixture of experts in every block."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary

LAYERS = {
    "mlp.router": ["mlp.gate"],
    "mlp.c_fc": ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"],
    "mlp.c_proj": ["mlp.experts.{}.down_proj"],
}


def read_qwen_experts(settings: HubSettings, count: int, width: int) -> dict[str, Any]:
    """Read what Qwen 3.5 has too. The arguments are the family's defaults."""
    settings.require("decoder_sparse_step", 1)
    settings.require("mlp_only_layers", [])
    size = {"swiglu_intermediate_size": settings.take("moe_intermediate_size", width)}
    return common.read_experts(settings, count, active=8) | size


def write_qwen_experts(config: GPTConfig) -> dict[str, Any]:
    sizes = {"num_experts": config.n_experts, "num_experts_per_tok": config.active_experts}
    return sizes | {"moe_intermediate_size": config.mlp_width}


def read(settings: HubSettings) -> GPTConfig:
    options = common.read_decoder(settings, vocab_size=151936, positions=32768, layers=24, kv_heads=4, width=2048)
    options |= common.read_biases(settings) | read_rotary(settings, options) | read_qwen_experts(settings, 128, 768)
    window = settings.optional("sliding_window", int, 4096)
    options["sliding_window"] = window if settings.take("use_sliding_window", False) else None
    return GPTConfig(**options, normalize_routing=settings.take("norm_topk_prob", False), use_qk_norm=True)


def write(config: GPTConfig) -> dict[str, Any]:
    keys = common.write_decoder(config) | common.write_biases(config) | write_rotary(config)
    keys |= {"sliding_window": config.sliding_window, "use_sliding_window": config.sliding_window is not None}
    return keys | write_qwen_experts(config) | {"norm_topk_prob": config.normalize_routing}


FAMILY = common.like_llama(
    "qwen3_moe", "Qwen 3 MoE", "Qwen3MoeForCausalLM", read=read, write=write, layers=common.LAYERS | LAYERS
)
