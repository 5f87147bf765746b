"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and shorter wavelengths within the windows."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, gemma2
from jsparse.models.families.family import HubSettings, Wrapper
from jsparse.models.families.rotary import read_rope, write_rotary


def read(settings: HubSettings) -> GPTConfig:
    period = settings.count("sliding_window_pattern", 6)
    options = gemma2.read_shared(settings, period=period, vocab_size=262208, positions=131072)
    by_type = HubSettings(settings.take("rope_parameters", {}))
    full, local = by_type.take(common.FULL, {}), by_type.take(common.SLIDING, {})
    by_type.refuse_rest("rotary settings")
    full = {"rope_theta": settings.take("rope_theta", 1e6)} | full | settings.take("rope_scaling", {})
    local = {"rope_theta": settings.take("rope_local_base_freq", 1e4)} | local
    local_theta = read_rope(local, options, types={"default": "default"})["rope_theta"]
    return GPTConfig(
        **options | read_rope(full, options),
        rope_local_theta=local_theta if "sliding_window" in options else None,
        use_qk_norm=True,
        logit_softcap=settings.optional("final_logit_softcapping", float),
    )


def write(config: GPTConfig) -> dict[str, Any]:
    own = {"rope_local_base_freq": float(config.rope_local_theta or config.rope_theta), "attn_logit_softcapping": None}
    return gemma2.write_shared(config) | write_rotary(config) | own


def text_config(settings: HubSettings) -> dict[str, Any]:
    """Beside a vision tower, the outer config ties the head, and the logits are never capped."""
    tied = settings.take("tie_word_embeddings", True)
    return settings.take("text_config", {}) | {"tie_word_embeddings": tied, "final_logit_softcapping": None}


FAMILY = common.like_llama(
    "gemma3_text",
    "Gemma 3",
    "Gemma3ForCausalLM",
    read=read,
    write=write,
    layers=gemma2.LAYERS,
    wrapper=Wrapper(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        text_config,
        prefixes=("language_model.", "model.language_model."),
        towers=("vision_tower.", "multi_modal_projector."),
    ),
)
