"""Granite: Llama with constant factors on the embedding, the branches, the scores and the logits."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary

_FACTORS = {
    "embedding_multiplier": "embedding_multiplier",
    "residual_multiplier": "residual_multiplier",
    "logits_scaling": "logit_divisor",
    "attention_multiplier": "attention_scale",
}


def read_shared(settings: HubSettings) -> dict[str, Any]:
    """Read what Granite 4.0 has too."""
    options = common.read_decoder(settings)
    factors = {ours: float(settings.take(theirs, 1.0)) for theirs, ours in _FACTORS.items()}
    return options | factors | read_rotary(settings, options)


def write_shared(config: GPTConfig) -> dict[str, Any]:
    factors = {theirs: float(getattr(config, ours) or config.head_size**-0.5) for theirs, ours in _FACTORS.items()}
    return common.write_decoder(config) | write_rotary(config) | factors


def read(settings: HubSettings) -> GPTConfig:
    return GPTConfig(**read_shared(settings) | common.read_biases(settings, mlp=True))


def write(config: GPTConfig) -> dict[str, Any]:
    return write_shared(config) | common.write_biases(config, mlp=True)


FAMILY = common.like_llama("granite", "Granite", "GraniteForCausalLM", read=read, write=write)
