"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and shorter wavelengths within the windows."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, gemma2
from jsparse.models.families.family import HubSettings, Wrapper
from jsparse.models.families.rotary import read_by_layer_type, write_rotary


def read(settings: HubSettings) -> GPTConfig:
    period = settings.count("sliding_window_pattern", 6)
    options = gemma2.read_shared(settings, period=period, vocab_size=262208, positions=131072)
    thetas = settings.take("rope_theta", 1e6), settings.take("rope_local_base_freq", 1e4)
    return GPTConfig(
        **options | read_by_layer_type(settings, options, *thetas),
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
        "gemma3", "Gemma3ForConditionalGeneration", text_config, towers=("vision_tower.", "multi_modal_projector.")
    ),
)
