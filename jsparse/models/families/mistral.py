"""Mistral: Llama with one sliding window for all blocks."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary


def read(settings: HubSettings) -> GPTConfig:
    options = common.read_decoder(settings, positions=131072, kv_heads=8, mlp_width=14336)
    window = settings.optional("sliding_window", int, 4096)
    return GPTConfig(**options, **read_rotary(settings, options), sliding_window=window)


def write(config: GPTConfig) -> dict[str, Any]:
    return common.write_decoder(config) | write_rotary(config) | {"sliding_window": config.sliding_window}


FAMILY = common.like_llama("mistral", "Mistral", "MistralForCausalLM", read=read, write=write)
