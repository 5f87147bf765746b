"""Mistral: Llama with a sliding window in all blocks, or as Ministral in some."""

import functools
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings, Wrapper, plain_text_config
from jsparse.models.families.rotary import read_rotary, write_rotary


def read(settings: HubSettings) -> GPTConfig:
    options = common.read_decoder(settings, positions=131072, kv_heads=8, mlp_width=14336)
    window = settings.optional("sliding_window", int, 4096)
    options |= common.read_layer_types(settings, options["n_layer"], window, lambda layer: True)
    return GPTConfig(**options, **read_rotary(settings, options))


def write(config: GPTConfig) -> dict[str, Any]:
    """Transformers takes a config with `layer_types` for Ministral's, so they are written only where blocks differ."""
    windows = {"sliding_window": config.sliding_window}
    if config.full_attention_layers:
        windows = common.write_layer_types(config)
    return common.write_decoder(config) | write_rotary(config) | windows


WRAPPER = Wrapper(
    "mistral3",
    "Mistral3ForConditionalGeneration",
    functools.partial(plain_text_config, tied=True),
    towers=("vision_tower.", "multi_modal_projector."),
)
FAMILY = common.like_llama(
    "mistral",
    "Mistral",
    "MistralForCausalLM",
    read=read,
    write=write,
    aliases={"ministral": "MinistralForCausalLM"},
    wrapper=WRAPPER,
)
