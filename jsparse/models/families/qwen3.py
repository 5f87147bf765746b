"""Qwen 3: Qwen 2 with a norm on each head's queries and keys in place of the biases."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, qwen2
from jsparse.models.families.family import HubSettings


def read(settings: HubSettings) -> GPTConfig:
    return GPTConfig(**qwen2.read_shared(settings, head_dim=128) | common.read_biases(settings), use_qk_norm=True)


def write(config: GPTConfig) -> dict[str, Any]:
    return qwen2.write(config) | common.write_biases(config)


FAMILY = common.like_llama("qwen3", "Qwen 3", "Qwen3ForCausalLM", read=read, write=write)
