"""The keys for rotary positions, which the families that have them share."""

import math
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families.family import HubSettings

_CONTEXT = "original_max_position_embeddings"


def read_rotary(settings: HubSettings) -> dict[str, Any]:
    """Transformers 4 writes `rope_theta` and `rope_scaling`, and Transformers 5 both in `rope_parameters`."""
    older, newer = settings.take("rope_scaling", {}), settings.take("rope_parameters", {})
    rope, outer = HubSettings(older or newer), settings.left.pop(_CONTEXT, None)
    options = {"rope_theta": rope.take("rope_theta", float(settings.take("rope_theta", 10000.0)))}
    rope.left.setdefault("rope_type", rope.left.pop("type", "default"))
    rope.require("partial_rotary_factor", 1)
    if rope.require("rope_type", "default", "llama3") == "llama3":
        rope.left |= {} if outer is None else {_CONTEXT: outer}
        names = "factor", _CONTEXT, "low_freq_factor", "high_freq_factor"
        factor, context, low, high = numbers = [rope.take(name, 0.0) for name in names]
        if min(numbers) <= 0:
            raise ValueError(f"llama3 rotary scaling needs {', '.join(names)}, all above 0")
        options |= {
            "rope_factor": factor,
            "rope_long_wavelength": context / low,
            "rope_short_wavelength": context / high,
        }
    if rope.left:
        raise ValueError(f"jsparse cannot reproduce the rotary settings {', '.join(rope.left)}")
    return options


def write_rotary(config: GPTConfig) -> dict[str, Any]:
    scaling: dict[str, Any] = {"rope_type": "default"}
    if config.rope_factor != 1:
        context = math.ceil(config.rope_long_wavelength)
        scaling = {
            "rope_type": "llama3",
            "factor": float(config.rope_factor),
            _CONTEXT: context,
            "low_freq_factor": context / config.rope_long_wavelength,
            "high_freq_factor": context / config.rope_short_wavelength,
        }
    return {
        # Transformers 4 would silently take its defaults if only the newer spelling were there.
        "rope_parameters": scaling | {"rope_theta": float(config.rope_theta)},
        "rope_theta": float(config.rope_theta),
        "rope_scaling": None if config.rope_factor == 1 else scaling,
    }
