"""Qwen 2 and 2.5: biases on q, k and v, and a sliding window from some block on."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary, write_rotary


def read_shared(settings: HubSettings, head_dim: int | None = None) -> dict[str, Any]:
    """Read what Qwen 3 has too."""
    options = common.read_decoder(
        settings, vocab_size=151936, positions=32768, kv_heads=32, head_dim=head_dim, mlp_width=22016
    )
    window, first = settings.optional("sliding_window", int, 4096), settings.take("max_window_layers", 28)
    window = window if settings.take("use_sliding_window", False) else None
    options |= common.read_layer_types(settings, options["n_layer"], window, lambda layer: layer >= first)
    return options | read_rotary(settings, options)


def read(settings: HubSettings) -> GPTConfig:
    settings.require("use_mrope", False)
    options: dict[str, Any] = read_shared(settings) | {"use_bias": True, "biased_layers": "qkv"}
    return GPTConfig(**options)


def write(config: GPTConfig) -> dict[str, Any]:
    windows = common.write_layer_types(config) | {"use_sliding_window": config.sliding_window is not None}
    return common.write_decoder(config) | write_rotary(config) | windows


FAMILY = common.like_llama("qwen2", "Qwen 2", "Qwen2ForCausalLM", read=read, write=write)
