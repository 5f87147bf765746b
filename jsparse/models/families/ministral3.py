"""Ministral 3 and Devstral 2: Mistral with YaRN, and with queries that grow past the original context."""

import json
import math
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, mistral
from jsparse.models.families.family import HubSettings
from jsparse.models.families.rotary import read_rope, rope_parameters

_GROWTH = "llama_4_scaling_beta"
_MSCALES = "mscale", "mscale_all_dim"
_DEFAULT_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
_DEFAULT_ROPE |= dict.fromkeys(_MSCALES, 1.0) | {_GROWTH: 0.1}


def read(settings: HubSettings) -> GPTConfig:
    options = common.read_decoder(
        settings, vocab_size=131072, positions=262144, layers=34, kv_heads=8, head_dim=128, mlp_width=14336, eps=1e-5
    )
    given = settings.take("rope_scaling", {}) or settings.take("rope_parameters", _DEFAULT_ROPE)
    rope = HubSettings({"rope_theta": settings.take("rope_theta", 1e4)} | given)
    growth, mscales = rope.take(_GROWTH, 0.0), {name: rope.take(name, 0.0) for name in _MSCALES if name in rope.left}
    has_amplitude = "attention_factor" in rope.left
    options |= read_rope(rope.left, options, types={"yarn": "yarn"})
    if not has_amplitude and all(mscales.get(name, 0) > 0 for name in _MSCALES):
        some, every = (1 + 0.1 * mscales[name] * math.log(max(options["rope_factor"], 1)) for name in _MSCALES)
        options["rope_attention_factor"] = some / every
    # Once the amplitude is written out Transformers ignores these, but other programs read only them.
    options["yarn_unused_keys"] += tuple(f"{name}={json.dumps(value)}" for name, value in mscales.items())
    return GPTConfig(**options, query_growth=float(growth), sliding_window=settings.optional("sliding_window", int))


def write(config: GPTConfig) -> dict[str, Any]:
    rope = rope_parameters(config) | {_GROWTH: float(config.query_growth)}
    rope["attention_factor"] = float(config.rope_attention_factor)
    return common.write_decoder(config) | {"rope_parameters": rope, "sliding_window": config.sliding_window}


FAMILY = common.like_llama(
    "ministral3", "Ministral 3", "Ministral3ForCausalLM", read=read, write=write, wrapper=mistral.WRAPPER
)
