"""Llama 1 to 3, and the models that are published under its architecture."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary


def read(settings: HubSettings) -> GPTConfig:
    settings.require("rope_interleaved", False)
    options = common.read_decoder(settings) | common.read_biases(settings, mlp=True)
    return GPTConfig(**options, **read_rotary(settings, options))


def write(config: GPTConfig) -> dict[str, Any]:
    return common.write_decoder(config) | common.write_biases(config, mlp=True) | write_rotary(config)


FAMILY = common.like_llama("llama", "Llama", "LlamaForCausalLM", read=read, write=write)
