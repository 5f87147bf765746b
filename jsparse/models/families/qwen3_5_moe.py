"""Qwen 3.5 and 3.6 with a mixture of experts in every block, and one shared expert that every token passes."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, qwen3_5, qwen3_moe
from jsparse.models.families.family import HubSettings


def read(settings: HubSettings) -> GPTConfig:
    settings.require("norm_topk_prob", True)
    experts = qwen3_moe.read_qwen_experts(settings, 256, 512)
    experts["shared_expert_size"] = settings.count("shared_expert_intermediate_size", 512)
    return GPTConfig(**qwen3_5.read_shared(settings, layers=40, kv_heads=2, width=2048) | experts)


def write(config: GPTConfig) -> dict[str, Any]:
    keys = qwen3_5.write(config) | qwen3_moe.write_qwen_experts(config)
    del keys["intermediate_size"]
    return keys | {"shared_expert_intermediate_size": config.shared_expert_size}


FAMILY = common.like_llama(
    "qwen3_5_moe_text",
    "Qwen 3.5 MoE",
    "Qwen3_5MoeForCausalLM",
    read=read,
    write=write,
    layers={
        **qwen3_5.FAMILY.layers,
        **qwen3_moe.LAYERS,
        "mlp.shared.c_fc": ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
        "mlp.shared.c_proj": ["mlp.shared_expert.down_proj"],
        "mlp.shared_gate": ["mlp.shared_expert_gate"],
    },
    wrapper=qwen3_5.with_towers("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
)
