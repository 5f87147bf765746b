"""OLMo 2: norms after the branches, and one over all heads of the queries and of the keys."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary

LAYERS = common.LAYERS | {"post_ln1": ["post_attention_layernorm"], "post_ln2": ["post_feedforward_layernorm"]}


def read_shared(settings: HubSettings) -> dict[str, Any]:
    """Read what OLMo 3 has too."""
    options = common.read_decoder(settings, vocab_size=50304, eps=1e-5) | common.read_biases(settings)
    return options | {"norm_placement": "post", "use_qk_norm": True, "qk_norm_across_heads": True}


def read(settings: HubSettings) -> GPTConfig:
    options = read_shared(settings)
    return GPTConfig(**options | read_rotary(settings, options))


def write(config: GPTConfig) -> dict[str, Any]:
    return common.write_decoder(config) | common.write_biases(config) | write_rotary(config)


FAMILY = common.like_llama("olmo2", "OLMo 2", "Olmo2ForCausalLM", read=read, write=write, layers=LAYERS)
