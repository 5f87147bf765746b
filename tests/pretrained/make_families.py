"""Tiny random models of every family, made by Transformers. Needs torch and transformers, and no jsparse.

python make_families.py                  writes each missing `families/NAME`, with its logits and greedy continuation
python make_families.py FOLDER...        compares Transformers' logits for exports with those in FOLDER.npz
"""

import logging
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers as hf

HERE = Path(__file__).parent / "families"
TOKENS, PROMPT = 40, 20
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 96, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
GROUPED = SIZES | {"num_key_value_heads": 2}
WIDE = GROUPED | {"head_dim": 8}
WINDOW = {"sliding_window": 7, "use_sliding_window": True}
YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 24}
LONG = {"rope_type": "longrope", "rope_theta": 50.0, "short_factor": [1.0, 1.2, 1.5], "long_factor": [1.1, 2.5, 6.0]}
GEMMA = WIDE | {"sliding_window": 7, "query_pre_attn_scalar": 3}


def gemma3():
    full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0}
    rope = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 20.0}}
    return GEMMA | {"sliding_window_pattern": 2, "final_logit_softcapping": 3.0, "rope_parameters": rope}


VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
GRANITE = GROUPED | {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.3}
GRANITE |= {"logits_scaling": 1.5, "attention_bias": True}
MINISTRAL3 = YARN | {"original_max_position_embeddings": 12, "factor": 8.0, "llama_4_scaling_beta": 0.4}
MINISTRAL3 |= {"mscale": 2.0, "mscale_all_dim": 0.5}
QWEN3_5 = WIDE | {"layer_types": ["linear_attention", "full_attention"], "attention_bias": True}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
QWEN3_5 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4}
MROPE = {"rope_theta": 50.0, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1], "mrope_interleaved": True}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
QWEN3_5_MOE = {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"} | EXPERTS
QWEN3_5_MOE |= {"shared_expert_intermediate_size": 12}
QWEN_VISION = {"hidden_size": 4, "intermediate_size": 4, "depth": 1, "num_heads": 1, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 16, "num_position_embeddings": 4, "spatial_merge_size": 1}


def gemma4(*types, **settings):
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": 300.0}
    rope = {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": 20.0}}
    layers = {"layer_types": [f"{kind}_attention" for kind in types], "num_hidden_layers": len(types)}
    sizes = {"head_dim": 4, "global_head_dim": 8, "intermediate_size": 12, "sliding_window": 7}
    return GROUPED | layers | sizes | {"rope_parameters": rope, "final_logit_softcapping": 3.0} | settings


def models():
    shared = {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    per_layer = {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 37}
    equal = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    return {
        "llama_wide": hf.LlamaConfig(**WIDE, attention_bias=True, rope_parameters=YARN | {"attention_factor": 1.3}),
        "mistral": hf.MistralConfig(**WIDE, sliding_window=7),
        "qwen2": hf.Qwen2Config(**GROUPED, **WINDOW, max_window_layers=1, tie_word_embeddings=True),
        "qwen3": hf.Qwen3Config(
            **WIDE, **WINDOW, max_window_layers=1, attention_bias=True, rope_parameters=YARN | {"beta_fast": 2.0}
        ),
        "smollm3": hf.SmolLM3Config(**GROUPED, **WINDOW, no_rope_layer_interval=2, mlp_bias=True),
        "phi3": hf.Phi3Config(
            **GROUPED | {"hidden_size": 32},
            sliding_window=13,
            original_max_position_embeddings=24,
            rope_parameters=LONG | {"partial_rotary_factor": 0.75},
        ),
        "olmo2": hf.Olmo2Config(**GROUPED, attention_bias=True),
        "gemma2": hf.Gemma2Config(
            **GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0, attention_bias=True
        ),
        "gemma3_text": hf.Gemma3TextConfig(**gemma3()),
        "gemma3_vision": hf.Gemma3Config(
            text_config=gemma3(), vision_config=VISION | {"image_size": 4, "patch_size": 2}, mm_tokens_per_image=1
        ),
        "gpt_neox": hf.GPTNeoXConfig(**SIZES | {"hidden_size": 32}, rotary_pct=0.5, rotary_emb_base=50),
        "gpt_neox_serial": hf.GPTNeoXConfig(
            **SIZES, rotary_pct=1.0, use_parallel_residual=False, attention_bias=False, hidden_act="gelu_fast"
        ),
        "granite": hf.GraniteConfig(**GRANITE, mlp_bias=True),
        "granite4": hf.GraniteMoeHybridConfig(
            **GRANITE,
            shared_intermediate_size=20,
            num_local_experts=0,
            num_experts_per_tok=0,
            layer_types=["attention"] * 2,
            mamba_n_heads=1,
            position_embedding_type="rope",
            tie_word_embeddings=True,
        ),
        "olmo3": hf.Olmo3Config(
            **GROUPED,
            sliding_window=7,
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters={
                "full_attention": YARN | {"attention_factor": 1.3},
                "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            },
        ),
        "ministral3_vision": hf.Mistral3Config(
            text_config=hf.Ministral3Config(**WIDE, rope_parameters=dict(MINISTRAL3), sliding_window=17),
            vision_config=VISION | {"image_size": 4, "patch_size": 2},
            image_token_index=37,
            tie_word_embeddings=False,
        ),
        "qwen3_5": hf.Qwen3_5TextConfig(**QWEN3_5, rope_parameters=dict(MROPE)),
        "qwen3_5_vision": hf.Qwen3_5Config(
            text_config=QWEN3_5 | {"rope_parameters": YARN | MROPE, "tie_word_embeddings": True},
            vision_config=QWEN_VISION,
            tie_word_embeddings=True,
        ),
        "gemma4": hf.Gemma4TextConfig(**gemma4("sliding", "full", "sliding", "sliding", "full", **shared, **per_layer)),
        "gemma4_vision": hf.Gemma4Config(
            text_config=gemma4("sliding", "full", hidden_size_per_layer_input=0, attention_bias=True, **equal)
            | {"pad_token_id": 0},
            vision_config=VISION
            | {"num_key_value_heads": 1, "head_dim": 4, "patch_size": 2, "position_embedding_size": 4}
            | {"use_clipped_linears": True},
        ),
        "gemma4_unified": hf.Gemma4UnifiedTextConfig(**gemma4("sliding", "full", **equal)),
        "qwen3_moe": hf.Qwen3MoeConfig(**WIDE, **WINDOW, **EXPERTS, attention_bias=True),
        "qwen3_5_moe_vision": hf.Qwen3_5MoeConfig(
            text_config=QWEN3_5_MOE | {"rope_parameters": dict(MROPE)}, vision_config=QWEN_VISION
        ),
        "gpt_oss": hf.GptOssConfig(
            **WIDE | {"intermediate_size": 8},
            sliding_window=7,
            num_local_experts=4,
            num_experts_per_tok=3,
            rope_parameters=YARN | {"beta_fast": 2.0, "beta_slow": 1.0, "truncate": False},
        ),
    }


def load(folder):
    """With eager attention, since the default leaves out Gemma 2's soft cap."""
    loader = auto_class(hf.AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def auto_class(config):
    return hf.AutoModelForImageTextToText if hasattr(config, "vision_config") else hf.AutoModelForCausalLM


def make(name, config):
    torch.manual_seed(0)
    model = auto_class(config).from_config(config)
    for key, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter) * 0.3)
        if key.endswith("A_log"):  # As initialised, a state would be forgotten within a token or two.
            parameter.copy_(torch.linspace(-5, 0, len(parameter)))
        if key.endswith("gate_up_proj_bias"):  # So that some values are clamped, at either end.
            parameter.view(-1)[::7] = torch.linspace(-8, 8, len(parameter.view(-1)[::7]))
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.to(torch.bfloat16).save_pretrained(HERE / name)
    (HERE / name / "generation_config.json").unlink()
    model, tokens = load(HERE / name), torch.randint(37, (1, TOKENS))
    written = tokens[:, :PROMPT]
    while written.shape[1] < TOKENS:
        written = torch.cat([written, model(written).logits[:, -1:].argmax(-1)], dim=1)
    arrays = {"tokens": tokens.int(), "logits": model(tokens).logits, "greedy": written[0, PROMPT:].int()}
    np.savez(HERE / name / "reference.npz", **{key: array.numpy() for key, array in arrays.items()})


def compare(folder):
    """Any warning of Transformers is an error, but those that it also gives for the published models."""

    class Refuse(logging.Handler):
        def emit(self, record):
            message = record.getMessage()
            assert "Please set the `factor` field" in message or "is falling back" in message, f"{folder}: {message}"

    hf.logging.add_handler(handler := Refuse(logging.WARNING))
    with warnings.catch_warnings(action="error"), np.load(folder.with_suffix(".npz")) as ours:
        model = load(folder)
        error = np.abs(model(torch.tensor(ours["tokens"])).logits.numpy() - ours["logits"]).max()
    hf.logging.remove_handler(handler)
    print(f"{folder.name}: {type(model).__name__}, logits within {error:.1e}")
    assert error < 1e-4


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    hf.logging.disable_progress_bar()
    for folder in sys.argv[1:]:
        compare(Path(folder))
    for name, config in {} if sys.argv[1:] else models().items():
        if not (HERE / name).exists():
            make(name, config)
