"""A Hugging Face `config.json` of the GPT-2 or Llama family as a `GPTConfig`, and back."""

import dataclasses
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

from jsparse.config.model import GPTConfig

# These do not change the logits. Dropout acts in training only, where it is the caller's choice.
_HARMLESS = re.compile(
    r"_.*|.*_token_id|.*_pdrop|attention_dropout|summary_.*|.*_version|(torch_)?dtype|id2label|label2id|n_ctx|use_cache"
    r"|initializer_range|task_specific_params|pretraining_tp|is_llama_config|reorder_and_upcast_attn|gradient_checkpointing"
    r"|output_.*|return_dict|transformers.js_config"
)
# Transformers acts on these in every family, in its masks, its cache or its loader. Any other that the family's own
# code does not read, it only stores.
_UNSUPPORTED = (
    "sliding_window attention_chunk_size kv_sharing_modes num_kv_shared_layers per_layer_config text_config "
    "is_encoder_decoder pruned_heads transformers_weights configuration_files"
)
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_CONTEXT = "original_max_position_embeddings"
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
    """The family and the model. What `GPT` cannot reproduce is refused; what Transformers ignores is warned of."""
    settings = _Settings(values)
    for name, reason in (("auto_map", "needs remote code"), ("quantization_config", "is quantised")):
        if name in settings.left:
            raise ValueError(f"it has {name}, so it {reason}; use the plain model that it was made from")
    if "model_type" not in settings.left:
        raise ValueError("model_type is missing")
    family = settings.require("model_type", "gpt2", "llama")
    for name in _UNSUPPORTED.split():
        if value := settings.left.pop(name, None):
            raise ValueError(f"{name} is {value!r:.40}, which jsparse cannot reproduce; use a model without it")
    settings.require("is_causal", True)
    config = _gpt2(settings) if family == "gpt2" else _llama(settings)
    settings.require("layer_types", ["full_attention"] * config.n_layer)
    if unknown := [name for name in settings.left if not _HARMLESS.fullmatch(name)]:
        warnings.warn(
            f"Transformers ignores these in a {family} model, as does jsparse: {', '.join(unknown)}", stacklevel=2
        )
    return family, config


def _gpt2(settings: _Settings) -> GPTConfig:
    settings.left |= {own: settings.left.pop(alias) for alias, own in _GPT2_ALIASES.items() if alias in settings.left}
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
    older, newer = settings.take("rope_scaling", {}), settings.take("rope_parameters", {})
    rope, outer = _Settings(older or newer), settings.left.pop(_CONTEXT, None)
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


def hub_settings(config: GPTConfig) -> dict[str, Any]:
    """The `config.json` that `parse_config` reads as `config`. Options that fit no family are refused by name."""
    is_llama = config.use_rope + config.use_swiglu + (config.norm == "rms") >= 2
    settings = _llama_settings(config) if is_llama else _gpt2_settings(config)
    settings |= {"vocab_size": config.vocab_size, "tie_word_embeddings": config.weight_tying}
    ours, theirs = _meaning(config), _meaning(parse_config(settings)[1])
    if odd := [name for name in ours if name in theirs and ours[name] != theirs[name]]:
        raise ValueError(
            f"`format` hf cannot hold {', '.join(f'`{name}` {ours[name]}' for name in odd)}, as "
            f"{'Llama' if is_llama else 'GPT-2'} has {', '.join(str(theirs[name]) for name in odd)}; "
            "give `format` safetensors"
        )
    return settings


def _meaning(config: GPTConfig) -> dict[str, Any]:
    """The options that decide the logits and that a family may lack, each in one spelling."""
    options = dataclasses.asdict(config) | {"n_kv_head": config.kv_heads}
    options["use_head_bias"] &= not config.weight_tying
    idle = ["dropout", "attention_dropout", "block_size", "max_positions", "swiglu_intermediate_size"]
    idle += ["gelu"] * config.use_swiglu
    return {name: value for name, value in options.items() if name not in idle and not name.startswith("rope_")}


def _gpt2_settings(config: GPTConfig) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_positions": config.positions,
        "n_layer": config.n_layer,
        "n_head": config.n_head,
        "n_embd": config.n_embd,
        "layer_norm_epsilon": config.norm_eps,
        "activation_function": next(name for name, gelu in _GELUS.items() if gelu == config.gelu),
    }


def _llama_settings(config: GPTConfig) -> dict[str, Any]:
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
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "max_position_embeddings": config.positions,
        "num_hidden_layers": config.n_layer,
        "num_attention_heads": config.n_head,
        "num_key_value_heads": config.kv_heads,
        "hidden_size": config.n_embd,
        "head_dim": config.head_size,
        "intermediate_size": config.mlp_width,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "attention_bias": config.use_bias,
        "mlp_bias": config.use_bias,
        # Transformers 4 would silently take its defaults if only the newer spelling were there.
        "rope_parameters": scaling | {"rope_theta": float(config.rope_theta)},
        "rope_theta": float(config.rope_theta),
        "rope_scaling": None if config.rope_factor == 1 else scaling,
    }
