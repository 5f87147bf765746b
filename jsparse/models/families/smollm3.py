"""SmolLM3: Llama with some blocks that have no positions."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, qwen2
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rotary


def read(settings: HubSettings) -> GPTConfig:
    options = common.read_decoder(
        settings, vocab_size=128256, positions=32768, layers=36, heads=16, kv_heads=4, width=2048, tied=True
    )
    layers, interval = options["n_layer"], settings.count("no_rope_layer_interval", 4)
    rotated = settings.take("no_rope_layers", [(i + 1) % interval for i in range(layers)])  # 1 means that it has them.
    if len(rotated) < layers:
        raise ValueError(f"no_rope_layers has {len(rotated)} entries for {layers} layers")
    window, used = settings.optional("sliding_window", int), settings.take("use_sliding_window", False)
    options |= common.read_layer_types(settings, layers, window if used else None, lambda layer: not rotated[layer])
    options |= common.read_biases(settings, mlp=True) | read_rotary(settings, options, theta=2e6)
    return GPTConfig(**options, no_rope_layers=tuple(layer for layer in range(layers) if not rotated[layer]))


def write(config: GPTConfig) -> dict[str, Any]:
    rotated = [int(layer not in config.no_rope_layers) for layer in range(config.n_layer)]
    return qwen2.write(config) | common.write_biases(config, mlp=True) | {"no_rope_layers": rotated}


FAMILY = common.like_llama("smollm3", "SmolLM3", "SmolLM3ForCausalLM", read=read, write=write)
