"""OLMo 3: OLMo 2 with a sliding window in three blocks of four, whose rotary positions are never scaled."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, olmo2
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_by_layer_type, write_by_layer_type, write_rotary

_THETA = 5e5


def read(settings: HubSettings) -> GPTConfig:
    options = olmo2.read_shared(settings)
    window = settings.optional("sliding_window", int, 4096)
    options |= common.read_layer_types(settings, options["n_layer"], window, lambda layer: (layer + 1) % 4 > 0)
    return GPTConfig(**options | read_by_layer_type(settings, options, settings.take("rope_theta", _THETA), _THETA))


def write(config: GPTConfig) -> dict[str, Any]:
    """The flat keys of the published models cannot give the windows another base than the default."""
    is_flat = (config.rope_local_theta or config.rope_theta) == config.rope_theta == _THETA
    keys = common.write_decoder(config) | common.write_biases(config) | common.write_layer_types(config)
    keys["sliding_window"] = config.sliding_window or config.positions  # Its mask is made even if no block reads it.
    return keys | (write_rotary(config) if is_flat else write_by_layer_type(config))


FAMILY = common.like_llama("olmo3", "OLMo 3", "Olmo3ForCausalLM", read=read, write=write, layers=olmo2.LAYERS)
