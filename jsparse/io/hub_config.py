"""A Hugging Face `config.json` as a `GPTConfig`, and back: what is the same for every family."""

import dataclasses
import math
import re
import warnings
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.io.hub_fp8 import QUANTISATION, scheme_of
from jsparse.models.families import FAMILIES
from jsparse.models.families.common import refuse_experts
from jsparse.models.families.family import Family, HubSettings

# These do not change the logits. Dropout acts in training only, where it is the caller's choice.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*_pdrop|summary_.*|.*_version|(torch_)?dtype|id2label|label2id|n_ctx|use_cache"
    r"|initializer_range|task_specific_params|pretraining_tp|is_llama_config|reorder_and_upcast_attn|gradient_checkpointing"
    r"|output_.*|return_dict|transformers.js_config|.*_dropout|cache_implementation|max_window_layers"
    r"|sliding_window_size|full_attn_mod|interpolate_factor"
)
# Transformers acts on these in every family, in its masks, its cache or its loader, so they are refused unless the
# family's file takes them. Any other that the family's own code does not read, Transformers only stores.
_UNSUPPORTED = (
    "sliding_window attention_chunk_size kv_sharing_modes num_kv_shared_layers per_layer_config text_config "
    "is_encoder_decoder pruned_heads transformers_weights configuration_files"
)
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"


def parse_config(values: Any) -> tuple[str, GPTConfig]:
    """Return the family and the model. It refuses what `GPT` cannot reproduce, and warns of what nobody reads."""
    family, settings = _family(HubSettings(values))
    config = dataclasses.replace(family.read(settings), model_type=family.model_type)
    refuse_experts(any(settings.left.get(name) for name in _EXPERTS))
    _refuse_code_and_quantisation(settings)
    for name in _UNSUPPORTED.split():
        if value := settings.left.pop(name, None):
            raise ValueError(f"{name} is {value!r:.40}, which jsparse cannot reproduce; use a model without it")
    settings.require("is_causal", True)
    settings.require("layer_types", ["full_attention"] * config.n_layer)
    if unknown := [name for name in settings.left if not _HARMLESS.fullmatch(name)]:
        warnings.warn(
            f"Transformers ignores these in a {family.name} model, as does jsparse: {', '.join(unknown)}", stacklevel=2
        )
    return family.model_type, config


def _family(settings: HubSettings) -> tuple[Family, HubSettings]:
    """Return the model's family, and the settings of its language model."""
    kind = settings.left.get("model_type")
    if kind is None:
        raise ValueError("model_type is missing")
    text = settings.left.get("text_config")
    has_experts = any(keys.get(name) for keys in (settings.left, text) if isinstance(keys, dict) for name in _EXPERTS)
    for family in FAMILIES.values():
        if family.wrapper and family.wrapper.model_type == kind:
            _refuse_code_and_quantisation(settings)
            settings.require("architectures", [family.wrapper.architecture])
            settings = HubSettings(family.wrapper.text_config(settings))
            settings.left.setdefault("model_type", family.model_type)
            break
        if kind in list(family.aliases):  # A list is searched, since `kind` may be unhashable.
            settings.left["model_type"] = family.model_type
    if settings.left["model_type"] not in list(FAMILIES):
        _refuse_code_and_quantisation(settings)
        refuse_experts(has_experts)
    family = FAMILIES[settings.require("model_type", *FAMILIES)]
    settings.require("architectures", [family.architecture], *([name] for name in family.aliases.values()))
    return family, settings


def _refuse_code_and_quantisation(settings: HubSettings) -> None:
    if "auto_map" in settings.left:
        raise ValueError("it has auto_map, so it needs remote code; use the plain model that it was made from")
    scheme_of(settings.left)
    settings.left.pop(QUANTISATION, None)  # FP8 and MXFP4 are widened on reading.


def hub_settings(config: GPTConfig) -> dict[str, Any]:
    """Return the `config.json` that `parse_config` reads as `config`, or name the options that fit no family."""
    if config.model_type not in (None, *FAMILIES):
        raise ValueError(f"`model_type` is {config.model_type!r}; give one of {', '.join(FAMILIES)}")
    ours, attempts = _meaning(config), []
    for family in _nearest(config) if config.model_type is None else [FAMILIES[config.model_type]]:
        settings = {"model_type": family.model_type, "architectures": [family.architecture], **family.write(config)}
        settings |= {"vocab_size": config.vocab_size, "tie_word_embeddings": config.weight_tying}
        try:
            theirs = _meaning(parse_config(settings)[1])
        except ValueError as error:
            attempts.append((math.inf, f"this model as {family.name}: {error}"))
            continue
        odd = [name for name in ours if name in theirs and ours[name] != theirs[name]]
        if not odd:
            return settings
        held = ", ".join(f"`{name}` {ours[name]}" for name in odd)
        attempts.append((len(odd), f"{held}, as {family.name} has {', '.join(str(theirs[name]) for name in odd)}"))
    _, nearest = min(attempts, key=lambda attempt: attempt[0])
    raise ValueError(f"a Hugging Face folder cannot hold {nearest}; give `format` safetensors")


def _nearest(config: GPTConfig) -> list[Family]:
    """Return the families of whose traits `config` lacks the fewest."""

    def lacking(family: Family) -> int:
        return sum(getattr(config, name) != value for name, value in family.traits.items())

    fewest = min(map(lacking, FAMILIES.values()))
    return [family for family in FAMILIES.values() if lacking(family) == fewest]


def _meaning(config: GPTConfig) -> dict[str, Any]:
    """Return the options that decide the logits and that a family may lack, each in one spelling."""
    options: dict[str, Any] = dataclasses.asdict(config) | {"n_kv_head": config.kv_heads, "head_dim": config.head_size}
    options["use_head_bias"] &= not config.weight_tying
    options["attention_scale"] = float(f"{config.attention_scale or config.head_size**-0.5:.6g}")
    for name in ("no_rope_layers", "full_attention_layers", "linear_attention_layers"):
        options[name] = sorted(set(options[name]))
    if len(options["full_attention_layers"]) == config.n_layer:
        options |= {"sliding_window": None, "full_attention_layers": [], "rope_local_theta": None}
    # A family that reads the rest of the rotary settings at all reads them as they were written.
    idle = ["dropout", "attention_dropout", "block_size", "max_positions", "model_type", "rope_theta", "rope_factor"]
    idle += ["rope_short_wavelength", "rope_long_wavelength", "swiglu_intermediate_size", "yarn_unused_keys"]
    if config.use_swiglu:
        idle += ["intermediate_size", "gelu"] if config.gate_activation == "silu" else ["intermediate_size"]
    if not config.use_bias:
        idle.append("biased_layers")
    options["intermediate_size"] = config.mlp_width
    return {name: value for name, value in options.items() if name not in idle}
