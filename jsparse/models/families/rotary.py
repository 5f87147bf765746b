"""The keys for rotary positions, which the families that have them share."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families.common import FULL, SLIDING
from jsparse.models.families.family import HubSettings

_ORIGINAL, _FRACTION = "original_max_position_embeddings", "partial_rotary_factor"
_TYPES = {name: name for name in ("default", "linear", "llama3", "yarn", "longrope")}
_YARN_TURNS = {"beta_fast": 32.0, "beta_slow": 1.0}


def read_rotary(
    settings: HubSettings,
    options: Mapping[str, Any],
    *,
    theta: float = 1e4,
    fraction: float | None = None,
    types: Mapping[str, str] = _TYPES,
) -> dict[str, Any]:
    """Transformers 4 writes `rope_theta` and `rope_scaling`, and Transformers 5 both in `rope_parameters`.

    `fraction` is the default of a family that can rotate a part of each head.
    """
    older, newer = settings.take("rope_scaling", {}), settings.take("rope_parameters", {})
    outer = {"rope_theta": settings.take("rope_theta", theta), _FRACTION: settings.take(_FRACTION, fraction or 1.0)}
    values = outer | (older or newer)
    if _ORIGINAL in settings.left:
        values[_ORIGINAL] = settings.left.pop(_ORIGINAL)
    return read_rope(values, options, partial=fraction is not None, types=types)


def read_by_layer_type(
    settings: HubSettings, options: Mapping[str, Any], theta: float, local_theta: float, kinds: Iterable[str] = _TYPES
) -> dict[str, Any]:
    """Read the positions of a family whose blocks with a sliding window have their own base, and no scaling."""
    by_type = HubSettings(settings.take("rope_parameters", {}))
    full = {"rope_theta": theta} | by_type.take(FULL, {}) | settings.take("rope_scaling", {})
    local = {"rope_theta": local_theta} | by_type.take(SLIDING, {})
    by_type.refuse_rest("rotary settings")
    local_theta = read_rope(local, options, types={"default": "default"})["rope_theta"]
    found = read_rope(full, options, types={kind: kind for kind in kinds})
    return found | {"rope_local_theta": local_theta if "sliding_window" in options else None}


def read_rope(
    values: Mapping[str, Any], options: Mapping[str, Any], *, partial: bool = False, types: Mapping[str, str] = _TYPES
) -> dict[str, Any]:
    """Read one `rope_parameters` object. `types` gives the meaning of each `rope_type` that the family takes."""
    rope, positions = HubSettings(values), options["block_size"]
    rope.left.setdefault("rope_type", rope.left.pop("type", "default"))
    kind, original = types[rope.require("rope_type", *types)], rope.count(_ORIGINAL, max(positions, 1))
    partial = partial or kind == "proportional"
    found: dict[str, Any] = {
        "rope_theta": float(rope.take("rope_theta", 1e4)),
        "rope_fraction": float(rope.take(_FRACTION, 1.0) if partial else rope.require(_FRACTION, 1)),
    }

    def positive(name: str, default: float = 0.0) -> float:
        number = rope.take(name, default)
        if number <= 0:
            raise ValueError(f"{kind} rotary scaling needs {name}, above 0")
        return number

    if kind == "linear":
        found |= {"rope_scaling": kind, "rope_factor": positive("factor")}
    elif kind == "proportional":
        found |= {"rope_scaling": kind, "rope_factor": positive("factor", 1.0)}
    elif kind == "llama3":
        found |= {"rope_factor": positive("factor")}
        found |= _wavelengths(original, positive("high_freq_factor"), positive("low_freq_factor"))
    elif kind != "default":
        factor = positive("factor", positions / original)
        amplitude = _amplitude(kind, factor, original)
        if kind == "yarn":
            found["yarn_truncate"] = rope.take("truncate", True)
            found |= {"rope_factor": factor} | _wavelengths(original, *(positive(*d) for d in _YARN_TURNS.items()))
        else:
            found |= {f"rope_{name}_factors": rope.numbers(f"{name}_factor") for name in ("short", "long")}
        found |= {"rope_scaling": kind, "rope_original_positions": original}
        found |= {"rope_attention_factor": positive("attention_factor", amplitude)}
    if kind == "yarn":
        found["yarn_unused_keys"] = _unused_keys(rope)
    rope.refuse_rest("rotary settings")
    return found


def _unused_keys(rope: HubSettings) -> tuple[str, ...]:
    """Take the keys of YaRN that Transformers ignores, such as `attn_factor`. Other programs read some of them."""
    names = [name for name in rope.left if name not in ("mscale", "mscale_all_dim")]
    return tuple(f"{name}={json.dumps(rope.left.pop(name))}" for name in sorted(names))


def write_rotary(config: GPTConfig, *, partial: bool = False) -> dict[str, Any]:
    """Write the flat keys of the published models, which every program reads. Only some read `rope_parameters`."""
    scaling = _scaling(config)
    if scaling is not None and scaling["rope_type"] not in ("llama3", "proportional"):
        scaling["type"] = scaling["rope_type"]  # The older name, which Ollama reads.
    outer = {"rope_theta": float(config.rope_theta)} | ({_FRACTION: float(config.rope_fraction)} if partial else {})
    return outer | {"rope_scaling": scaling}


def rope_parameters(config: GPTConfig, *, partial: bool = False) -> dict[str, Any]:
    """Return the same as one object, for the families that were published with it."""
    keys = write_rotary(config, partial=partial)
    return (keys.pop("rope_scaling") or {"rope_type": "default"}) | keys


def write_by_layer_type(config: GPTConfig) -> dict[str, Any]:
    local = {"rope_type": "default", "rope_theta": float(config.rope_local_theta or config.rope_theta)}
    return {"rope_parameters": {FULL: rope_parameters(config), SLIDING: local}}


def _scaling(config: GPTConfig) -> dict[str, Any] | None:
    kind, factor = config.rope_scaling, float(config.rope_factor)
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    if kind == "proportional":
        return {"rope_type": kind, _FRACTION: float(config.rope_fraction)} | ({} if factor == 1 else {"factor": factor})
    original = config.rope_original_positions or math.ceil(config.rope_long_wavelength)
    fast, slow = original / config.rope_short_wavelength, original / config.rope_long_wavelength
    keys: dict[str, Any] = {"rope_type": kind, _ORIGINAL: original}
    if kind == "llama3":
        return None if factor == 1 else keys | {"factor": factor, "low_freq_factor": slow, "high_freq_factor": fast}
    if kind == "yarn":
        keys |= {"factor": factor, "beta_fast": fast, "beta_slow": slow}
        keys = config.yarn_unused_values | keys | ({} if config.yarn_truncate else {"truncate": False})
    else:
        keys |= {"short_factor": list(config.rope_short_factors), "long_factor": list(config.rope_long_factors)}
        keys["factor"] = factor = max(config.positions / original, 1.0)
    if config.rope_attention_factor != _amplitude(kind, factor, original):
        keys["attention_factor"] = float(config.rope_attention_factor)
    return keys


def _wavelengths(context: int, fast: float, slow: float) -> dict[str, float]:
    """Return the wavelengths that make `fast` and `slow` turns within `context`."""
    return {"rope_short_wavelength": context / fast, "rope_long_wavelength": context / slow}


def _amplitude(kind: str, factor: float, original: int) -> float:
    """Return the default of `attention_factor`, for a context that is stretched by `factor`."""
    growth = math.log(max(factor, 1))
    return 1 + 0.1 * growth if kind == "yarn" else math.sqrt(1 + growth / math.log(max(original, 2)))
