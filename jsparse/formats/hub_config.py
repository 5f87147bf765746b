"""A Hugging Face `config.json` of the GPT-2 or Llama family as a `GPTConfig`."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from jsparse.models.config import GPTConfig

# These do not change the logits. Dropout acts in training only, where it is the caller's choice.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*_pdrop|attention_dropout|summary_.*|.*_version|(torch_)?dtype|id2label|label2id|n_ctx|use_cache"
    r"|initializer_range|task_specific_params|pretraining_tp|is_llama_config|reorder_and_upcast_attn|gradient_checkpointing"
)
_GELUS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu": "erf"}


class _Settings:
    """Hands out each setting once, so that those that nothing asked for are known at the end."""

    def __init__(self, values: Any) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"a JSON object is needed, not {values!r:.40}")
        self.left = {name: value for name, value in values.items() if value is not None}

    def take(self, name: str, default: Any) -> Any:
        """The default gives the type, and is that of Transformers."""
        value = self.left.pop(name, default)
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise ValueError(f"{name} must be of type {type(default).__name__}, not {value!r}")
        return value

    def require(self, name: str, *allowed: Any) -> Any:
        """The first of `allowed` is the default."""
        if (value := self.left.pop(name, allowed[0])) not in allowed:
            raise ValueError(f"{name} is {value!r}, and jsparse reproduces only {' or '.join(map(repr, allowed))}")
        return value


def parse_config(values: Any) -> tuple[str, GPTConfig]:
    """The family and the model. A setting that `GPT` cannot reproduce is refused, and an unknown one is warned of."""
    settings = _Settings(values)
    for name, reason in (("auto_map", "needs remote code"), ("quantization_config", "is quantised")):
        if name in settings.left:
            raise ValueError(f"it has {name}, so it {reason}; use the plain model that it was made from")
    if "model_type" not in settings.left:
        raise ValueError("model_type is missing")
    family = settings.require("model_type", "gpt2", "llama")
    config = _gpt2(settings) if family == "gpt2" else _llama(settings)
    if unknown := [name for name in settings.left if not _HARMLESS.fullmatch(name)]:
        warnings.warn(f"jsparse does not know these settings of a {family} model: {', '.join(unknown)}", stacklevel=3)
    return family, config


def _gpt2(settings: _Settings) -> GPTConfig:
    width = settings.take("n_embd", 768)
    settings.require("architectures", ["GPT2LMHeadModel"])
    settings.require("n_inner", 4 * width)
    settings.require("scale_attn_weights", True)
    settings.require("scale_attn_by_inverse_layer_idx", False)
    settings.require("add_cross_attention", False)
    return GPTConfig(
        vocab_size=settings.take("vocab_size", 50257),
        block_size=settings.take("n_positions", 1024),
        n_layer=settings.take("n_layer", 12),
        n_head=settings.take("n_head", 12),
        n_embd=width,
        dropout=0,
        norm_eps=settings.take("layer_norm_epsilon", 1e-5),
        gelu=_GELUS[settings.require("activation_function", *_GELUS)],  # type: ignore[arg-type]
        use_head_bias=False,
        weight_tying=settings.take("tie_word_embeddings", True),
    )


def _llama(settings: _Settings) -> GPTConfig:
    width, heads = settings.take("hidden_size", 4096), settings.take("num_attention_heads", 32)
    use_bias = settings.take("attention_bias", False)
    if settings.take("mlp_bias", False) != use_bias:
        raise ValueError("attention_bias and mlp_bias differ, and jsparse has biases in all blocks' layers or in none")
    settings.require("architectures", ["LlamaForCausalLM"])
    settings.require("head_dim", width // max(heads, 1))
    settings.require("hidden_act", "silu")
    settings.require("rope_interleaved", False)
    settings.require("partial_rotary_factor", 1)
    return GPTConfig(
        vocab_size=settings.take("vocab_size", 32000),
        block_size=settings.take("max_position_embeddings", 2048),
        n_layer=settings.take("num_hidden_layers", 32),
        n_head=heads,
        n_kv_head=settings.take("num_key_value_heads", heads),
        n_embd=width,
        dropout=0,
        norm="rms",
        norm_eps=settings.take("rms_norm_eps", 1e-6),
        use_bias=use_bias,
        use_head_bias=False,
        use_swiglu=True,
        swiglu_intermediate_size=settings.take("intermediate_size", 11008),
        weight_tying=settings.take("tie_word_embeddings", False),
        use_rope=True,
        **_rotary(settings),
    )


def _rotary(settings: _Settings) -> dict[str, Any]:
    """Transformers 4 writes `rope_theta` and `rope_scaling`, and Transformers 5 both in `rope_parameters`."""
    rope = _Settings(settings.take("rope_parameters", {}) | settings.take("rope_scaling", {}))
    options = {"rope_theta": rope.take("rope_theta", float(settings.take("rope_theta", 10000.0)))}
    rope.left.setdefault("rope_type", rope.left.pop("type", "default"))
    rope.require("partial_rotary_factor", 1)
    if rope.require("rope_type", "default", "llama3") == "llama3":
        names = "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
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
