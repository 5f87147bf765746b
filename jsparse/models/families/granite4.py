"""The dense models of Granite 4.0, which are published in the architecture of those with Mamba layers and experts."""

from typing import Any

from jsparse.config.model import GPTConfig
from jsparse.models.families import common, granite
from jsparse.models.families.family import HubSettings

_UNUSED = "mamba_", "time_step_", "num_experts_per_tok", "router_aux_loss_coef", "init_method", "normalization_function"


def read(settings: HubSettings) -> GPTConfig:
    common.refuse_experts(settings.take("num_local_experts", 8))
    options = granite.read_shared(settings) | common.read_biases(settings)
    options["swiglu_intermediate_size"] = settings.take("shared_intermediate_size", 1024)
    if settings.take("layer_types", []) not in ([kind] * options["n_layer"] for kind in ("attention", common.FULL)):
        raise ValueError("it has Mamba layers, which jsparse does not support; use a Granite without -h- in its name")
    if settings.optional("position_embedding_type", str) != "rope":
        options["no_rope_layers"] = range(options["n_layer"])
    settings.ignore(*_UNUSED)
    return GPTConfig(**options)


def write(config: GPTConfig) -> dict[str, Any]:
    """Transformers checks that Mamba's heads divide its width, even in a model without such layers."""
    return (
        granite.write_shared(config)
        | common.write_biases(config)
        | {
            "shared_intermediate_size": config.mlp_width,
            "layer_types": ["attention"] * config.n_layer,
            "position_embedding_type": "nope" if config.no_rope_layers else "rope",
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            "mamba_n_heads": 1,
            "mamba_d_head": 2 * config.n_embd,
            "mamba_expand": 2,
            "mamba_d_conv": 4,
            "mamba_d_state": 256,
            "mamba_n_groups": 1,
        }
    )


FAMILY = common.like_llama(
    "granitemoehybrid",
    "Granite 4.0",
    "GraniteMoeHybridForCausalLM",
    read=read,
    write=write,
    layers=common.LAYERS | {"mlp.c_fc": ["shared_mlp.input_linear"], "mlp.c_proj": ["shared_mlp.output_linear"]},
)
