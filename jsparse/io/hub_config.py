"""A Hugging Face `config.json` as a `GPTConfig`, and back: what is the same for every family."""

import dataclasses
import re
import warnings
from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import FAMILIES
from jsparse.models.families.family import Family, HubSettings

# These do not change the logits. Dropout acts in training only, where it is the caller's choice.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*_pdrop|attention_dropout|summary_.*|.*_version|(torch_)?dtype|id2label|label2id|n_ctx|use_cache"
    r"|initializer_range|task_specific_params|pretraining_tp|is_llama_config|reorder_and_upcast_attn|gradient_checkpointing"
    r"|output_.*|return_dict|transformers.js_config"
)
# Transformers acts on these in every family, in its masks, its cache or its loader, so they are refused unless the
# family's file takes them. Any other that the family's own code does not read, Transformers only stores.
_UNSUPPORTED = (
    "sliding_window attention_chunk_size kv_sharing_modes num_kv_shared_layers per_layer_config text_config "
    "is_encoder_decoder pruned_heads transformers_weights configuration_files"
)


def parse_config(values: Any) -> tuple[str, GPTConfig]:
    """The family and the model. What `GPT` cannot reproduce is refused; what Transformers ignores is warned of."""
    settings = HubSettings(values)
    for name, reason in (("auto_map", "needs remote code"), ("quantization_config", "is quantised")):
        if name in settings.left:
            raise ValueError(f"it has {name}, so it {reason}; use the plain model that it was made from")
    if "model_type" not in settings.left:
        raise ValueError("model_type is missing")
    family = settings.require("model_type", *FAMILIES)
    settings.require("architectures", [FAMILIES[family].architecture])
    config = FAMILIES[family].read(settings)
    for name in _UNSUPPORTED.split():
        if value := settings.left.pop(name, None):
            raise ValueError(f"{name} is {value!r:.40}, which jsparse cannot reproduce; use a model without it")
    settings.require("is_causal", True)
    settings.require("layer_types", ["full_attention"] * config.n_layer)
    if unknown := [name for name in settings.left if not _HARMLESS.fullmatch(name)]:
        warnings.warn(
            f"Transformers ignores these in a {family} model, as does jsparse: {', '.join(unknown)}", stacklevel=2
        )
    return family, config


def hub_settings(config: GPTConfig, model_type: str | None = None) -> dict[str, Any]:
    """The `config.json` that `parse_config` reads as `config`. Options that fit no family are refused by name.

    `model_type` is the model's family, where that is known.
    """
    ours, attempts = _meaning(config), []
    for family in _nearest(config) if model_type is None else [FAMILIES[model_type]]:
        settings = {"model_type": family.model_type, "architectures": [family.architecture], **family.write(config)}
        settings |= {"vocab_size": config.vocab_size, "tie_word_embeddings": config.weight_tying}
        theirs = _meaning(parse_config(settings)[1])
        if not (odd := {name: theirs[name] for name in ours if name in theirs and ours[name] != theirs[name]}):
            return settings
        attempts.append((family, odd))
    family, odd = min(attempts, key=lambda attempt: len(attempt[1]))
    raise ValueError(
        f"`format` hf cannot hold {', '.join(f'`{name}` {ours[name]}' for name in odd)}, as "
        f"{family.name} has {', '.join(map(str, odd.values()))}; give `format` safetensors"
    )


def _nearest(config: GPTConfig) -> list[Family]:
    """The families of whose traits `config` lacks the fewest."""

    def lacking(family: Family) -> int:
        return sum(getattr(config, name) != value for name, value in family.traits.items())

    fewest = min(map(lacking, FAMILIES.values()))
    return [family for family in FAMILIES.values() if lacking(family) == fewest]


def _meaning(config: GPTConfig) -> dict[str, Any]:
    """The options that decide the logits and that a family may lack, each in one spelling."""
    options = dataclasses.asdict(config) | {"n_kv_head": config.kv_heads}
    options["use_head_bias"] &= not config.weight_tying
    idle = ["dropout", "attention_dropout", "block_size", "max_positions", "swiglu_intermediate_size"]
    idle += ["gelu"] * config.use_swiglu
    return {name: value for name, value in options.items() if name not in idle and not name.startswith("rope_")}
