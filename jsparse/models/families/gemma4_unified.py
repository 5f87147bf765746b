"""The Gemma 4 that reads images and sound without towers. Its language model has no per-layer embeddings."""

from jsparse.config.model import GPTConfig
from jsparse.models.families import gemma4
from jsparse.models.families.family import HubSettings


def read(settings: HubSettings) -> GPTConfig:
    settings.require("hidden_size_per_layer_input", 0)
    return gemma4.read(settings, positions=262144, window=1024, layer_input=0)


FAMILY = gemma4.FAMILY._replace(
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    read=read,
    wrapper=gemma4.WRAPPER._replace(model_type="gemma4_unified", architecture="Gemma4UnifiedForConditionalGeneration"),
)
